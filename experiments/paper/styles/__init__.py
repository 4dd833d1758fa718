"""The paper's experiments in the subspace of styles, where effects are large enough to tell."""
