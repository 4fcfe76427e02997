"""The processes and sockets of `convserve serve`."""
