"""Objects that exist in the caller and on a worker: naming them, and keeping both copies alike."""
