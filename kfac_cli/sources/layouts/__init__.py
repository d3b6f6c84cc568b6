"""Which stored array is what, and how to name and scale it."""
