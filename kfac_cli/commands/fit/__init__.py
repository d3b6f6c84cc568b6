"""`fit-update`: what an implementation really applied to a gradient."""
