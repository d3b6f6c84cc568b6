"""Where work runs: threads, processes or a cluster, with progress and signals."""
