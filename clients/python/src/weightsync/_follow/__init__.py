"""From the daemon to the caller's tensors."""
