"""Bytes in a file or a zip archive, read as arrays."""
