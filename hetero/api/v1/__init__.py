"""hetero's own REST API under /v1: one file for each group of routes."""
