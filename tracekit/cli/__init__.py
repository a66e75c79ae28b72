"""The `tracekit` command: one module a subcommand, each a thin layer over a Python function."""
