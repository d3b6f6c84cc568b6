"""Sums over a layer's samples."""
