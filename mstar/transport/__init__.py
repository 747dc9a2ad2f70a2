"""Typed messages between the conductor and the workers, and how tensors travel."""
