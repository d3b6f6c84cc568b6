"""The eigenvalue work that `check`, `condition` and `spectrum` share."""
