"""`check`: what is wrong with one dump or checkpoint."""
