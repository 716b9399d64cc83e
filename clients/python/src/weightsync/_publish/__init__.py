"""From the caller's tensors to the daemon."""
