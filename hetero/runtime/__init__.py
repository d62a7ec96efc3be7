"""The one driver: it starts a group of workers, sends them runs and calls, waits and supervises."""
