"""A function per command: open the sources, call the core, return a Report."""
