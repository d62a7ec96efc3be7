"""The experts of transformers' mixture-of-experts models, quick on a CPU."""
