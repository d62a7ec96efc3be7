"""Below the application: the process, its HTTP connections and the express lane."""
