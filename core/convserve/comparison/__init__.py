"""Two models on the same images: which is more accurate, which is faster, and where they differ."""
