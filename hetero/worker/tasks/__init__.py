"""The order of a worker's forwards and backwards, and their overlap while they wait for peers."""
