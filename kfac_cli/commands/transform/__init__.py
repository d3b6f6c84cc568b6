"""The commands that make new arrays from factors."""
