"""Training over a file: batches in, checkpoints out, and resuming."""
