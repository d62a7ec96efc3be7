"""The contenders of chain.py and serving.py, each of which runs in a process of its own."""
