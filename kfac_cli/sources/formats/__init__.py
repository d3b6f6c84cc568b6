"""From bytes to a Store, and safe writing."""
