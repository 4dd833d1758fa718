"""A model as a stack of layers that can be run one at a time, whatever its architecture."""
