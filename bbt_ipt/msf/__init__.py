"""Multi-task subspace finding: a prompt for each task, then an auto-encoder over them."""
