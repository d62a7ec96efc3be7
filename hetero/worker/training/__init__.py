"""A worker's part in a training step: its gradients, optimizers and updates."""
