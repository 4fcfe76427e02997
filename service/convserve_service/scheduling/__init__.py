"""From an admitted request to a batch on a lane."""
