"""The trials of faults.py. Each takes a running server and returns what it found."""
