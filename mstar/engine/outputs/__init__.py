"""Turns what the workers produce into the chunks that clients read."""
