"""Frozen language models under a soft prompt."""
