"""From a path or an object to the arrays that a command works on."""
