"""From samples to batches: the splits, the pixel cache and augmentation."""
