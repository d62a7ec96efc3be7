"""Named pipelines behind a server: admission, batching and the state folder."""
