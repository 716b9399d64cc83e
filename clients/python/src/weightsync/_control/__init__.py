"""The daemon's control API."""
