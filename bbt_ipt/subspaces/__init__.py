"""Decoders from a few numbers to what is tuned, and the files that hold learned ones."""
