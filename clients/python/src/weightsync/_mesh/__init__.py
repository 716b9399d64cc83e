"""What `connect` and `start` return."""
