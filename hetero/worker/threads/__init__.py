"""How many threads each worker on a machine computes with."""
