"""The subcommands, with one module for each."""
