"""hetero's own module types. Those for pretrained models are in `hf`."""
