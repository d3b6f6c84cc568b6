"""The commands that work out a reference from a layer's samples."""
