"""Decodes, resamples and encodes sound."""
