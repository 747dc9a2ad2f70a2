"""Prepares requests for the conductor, within a budget of memory."""
