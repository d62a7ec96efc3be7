"""The HTTP face of the service. Only this package imports Starlette and uvicorn.

Every request passes through `app.py`. To add a route, write it and its `Operation` in `v1/`, `v2/`
or `monitoring/`; `errors.py` turns whatever it raises into a status. A route that computes brings
only its format: `codecs/inference.py` applies the limits, and the service has the queue.
"""
