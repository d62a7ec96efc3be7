"""What a worker's modules hold: weights, buffers and attributes, and which of them changed."""
