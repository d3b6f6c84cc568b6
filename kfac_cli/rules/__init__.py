"""What every rule and hint has in common."""
