"""A layer's inputs and gradients as samples, and the sums over them."""
