"""How processes talk: messages, frames, and the links that carry them."""
