"""What holds among a healthy parameter's arrays. Each function returns a hit if its law is broken.

Corruption is off by orders of magnitude, so each law has a margin that covers rounding, and the
optimisers that share a key and differ in its meaning.
"""
