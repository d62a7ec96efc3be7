"""The workers of a split model, as the process that runs its `forward` reaches them."""
