"""Graph rewrites, each of which gives a new model and leaves its input as it was."""
