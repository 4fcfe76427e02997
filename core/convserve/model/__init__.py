"""The model file: its card, its labels and its graph."""
