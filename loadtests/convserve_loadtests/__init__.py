"""The load generator behind `convserve load`."""
