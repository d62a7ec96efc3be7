"""Workers, the Ray actors that hold them, and the links between them."""
