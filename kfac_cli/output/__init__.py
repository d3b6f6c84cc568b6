"""Writes results, pages and pictures, each whole or not at all."""
