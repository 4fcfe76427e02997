"""`train`, and `export`, which is here because only this part can rebuild the network of a run."""
