"""Folders, and the checkpoints that are saved as one."""
