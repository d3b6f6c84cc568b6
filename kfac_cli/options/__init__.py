"""How options are declared, checked, and read from a config file."""
