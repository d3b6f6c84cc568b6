"""The commands that measure and do not judge: inspect, condition, spectrum and load."""
