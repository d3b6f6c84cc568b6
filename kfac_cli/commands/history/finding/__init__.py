"""Finds a run's checkpoints, their steps and their order, from names and listings alone."""
