"""Running a model file on this machine's cores and devices."""
