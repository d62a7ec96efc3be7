"""Ray, and only Ray: the CPU and GPU actors, start-up, reservations and the Ray link."""
