"""Reports quality on unseen tasks. Nothing here chooses anything."""
