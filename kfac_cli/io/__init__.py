"""Addresses, file formats, library layouts and atomic writing."""
