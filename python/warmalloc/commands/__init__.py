"""One module for each subcommand. Its docstring is its help; `add_arguments` and `run` are what cli.py calls."""
