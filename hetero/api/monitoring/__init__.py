"""Seeing what the server does: health checks, metrics, logs, the status page and /docs."""
