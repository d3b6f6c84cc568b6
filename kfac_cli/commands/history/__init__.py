"""`history`: when a run went bad, where, and why."""
