"""Takes a job from its settings to a saved run, one at a time or as a sweep."""
