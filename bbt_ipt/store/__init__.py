"""Runs and output folders on disk."""
