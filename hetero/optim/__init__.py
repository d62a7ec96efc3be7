"""`hetero.Optimizer`, which steps weights where they live."""
