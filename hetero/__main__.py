"""`python -m hetero`."""

from hetero.cli.main import main

main()
