"""Measures the directions of a LoRA by forward passes, one layer at a time and in bounded memory."""
