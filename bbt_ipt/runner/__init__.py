"""Takes a run from its settings to its saved folder, one at a time or as a sweep."""
