"""The Typer app: options, help, and the mapping of errors to exit codes."""
