"""The eigenvalue work that several commands share."""
