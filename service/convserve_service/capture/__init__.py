"""Keeping images for a person to review: `serve --capture`."""
