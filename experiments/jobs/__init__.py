"""Each job for generated text, measured beside its rivals."""
