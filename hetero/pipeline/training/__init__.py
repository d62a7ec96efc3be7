"""Training: the step that a spec describes, and what a loop of the user's own needs."""
