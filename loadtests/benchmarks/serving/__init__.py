"""The race of convserve against its peers: `make bench`. docs/performance.md has the method."""
