"""`compare`: are two sources equal, and if not, why."""
