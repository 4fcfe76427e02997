"""Looking inside a model: what it looked at, its first filters, and what any layer makes of an image."""
