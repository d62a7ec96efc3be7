"""The optimizers, schedules and metrics that a spec names."""
