"""Finds the function of a layer that turned a gradient into an update."""
