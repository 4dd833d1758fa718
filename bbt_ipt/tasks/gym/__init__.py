"""Builds the collection of public tasks on the user's machine, from its sources."""
