"""One call of a moved module, forward and backward, on both sides."""
