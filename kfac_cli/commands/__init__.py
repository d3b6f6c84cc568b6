"""A folder for each feature, with its options, its command, its rules and its report."""
