"""Reads the state of any optimiser as parameters, whether or not it has curvature."""
