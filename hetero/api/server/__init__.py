"""Below the application: the process and its HTTP connections."""
