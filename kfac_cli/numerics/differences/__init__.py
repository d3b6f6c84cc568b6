"""How two arrays differ, and why."""
