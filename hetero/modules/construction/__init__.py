"""From a module's entry in a spec to the nn.Module: its type, arguments, seed and floating type."""
