"""Loads a checkpoint's tensors into modules."""
