"""The optimiser: faster variants of a model file, at a checked accuracy. It needs no PyTorch."""
