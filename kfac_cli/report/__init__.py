"""What a command returns, and each format that it is shown in."""
