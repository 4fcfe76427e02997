"""Benchmarks of serving and of training. They are not part of the installed package."""
