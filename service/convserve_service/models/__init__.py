"""The models that are served, and the folders that they come from."""
