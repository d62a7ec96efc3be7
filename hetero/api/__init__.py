"""The HTTP face of the service. Only this package imports FastAPI.

`app.py` lists the routers. To add a route, write it and its OpenAPI description in `v1/`, `v2/` or
`monitoring/`; `errors.py` turns whatever it raises into a status.
"""
