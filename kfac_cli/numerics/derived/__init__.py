"""Holds what a library derives from its factors against those factors."""
