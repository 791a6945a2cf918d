"""Turns one step's tensors into buckets, passes and launches."""
