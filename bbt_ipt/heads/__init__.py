"""Small models that turn a frozen model's outputs into label probabilities.

A head is a frozen dataclass. `fit` makes one from labelled rows, `apply` gives logits [N, C], and its fields are all
that a run saves of it. Calibration has the same form, and lives in `measures` because every dev check holds one.
"""
