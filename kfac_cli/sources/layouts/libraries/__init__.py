"""A layout for each library that kfac knows."""
