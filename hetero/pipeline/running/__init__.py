"""Running batches forward: one, a stream of them, under autograd, or to evaluate."""
