"""A PyTorch network becomes a model file. Needs the `train` extra."""
