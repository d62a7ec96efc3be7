"""The command line. Each command imports torch and Ray only when it runs, so `--help` is quick."""
