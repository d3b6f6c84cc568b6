"""A series of checkpoints, reduced to a few numbers for each layer."""
