"""The optional outputs of a model file: its `embedding`, and the `distance` of that from the training data."""
