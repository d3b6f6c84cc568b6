"""The ways in which `identify` matches an optimiser's states with a model's parameters."""
