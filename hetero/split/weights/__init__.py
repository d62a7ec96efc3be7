"""Weights that have moved to a worker, as the caller goes on using them."""
