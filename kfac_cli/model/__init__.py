"""What was saved and what was found: arrays, Stores, Snapshots and Results."""
