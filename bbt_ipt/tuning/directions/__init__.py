"""Directions for a LoRA that forward passes measure, and where their rows come from."""
