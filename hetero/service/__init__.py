"""Named pipelines behind a server: admission, batching and the state folder.

`Service` holds a `ServedPipeline` for each name. Every inference enters by `ServedPipeline.infer`,
gets a `RequestSignature`, and waits in the `Batcher` until it runs with others like it.
"""
