"""The caller's tensors, whichever library holds them, as bits that can be read and written by ranges."""
