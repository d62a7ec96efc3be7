"""The express lane: small inferences, answered straight from the connection.

ASGI's task, scope and messages cost more than a small model does. So the lane takes a small `run`
or `infer` request from the socket to `ServedPipeline.submit` and back by plain calls, with the same
codecs as the routes. A request that it cannot decode or queue goes to the application untouched.
"""
