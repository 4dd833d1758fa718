"""Ways to compute a model's scores: a plain one for any architecture, and fast ones for some."""
