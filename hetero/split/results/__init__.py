"""Results that stay on the worker that made them, until their values are used."""
