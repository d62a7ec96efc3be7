"""What Python users call: the pipeline, training and checkpoints."""
