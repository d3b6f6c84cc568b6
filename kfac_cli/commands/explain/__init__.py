"""`explain`, and the registry of every rule and hint."""
