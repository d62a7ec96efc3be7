"""Weights in 8 bits, with a scale for each output row, and products with them."""
