"""What a factor's eigenvalues say, and the work that is done with them."""
