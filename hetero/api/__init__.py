"""The HTTP face of the service. Only this package imports FastAPI."""
