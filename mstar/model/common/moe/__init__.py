"""The decoder with a mixture of experts."""
