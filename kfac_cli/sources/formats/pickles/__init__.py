"""Pickled objects, read as data."""
