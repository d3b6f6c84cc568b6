"""A function for each command: open the sources, call the core, return a Result."""
