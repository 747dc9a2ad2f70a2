"""Metrics and request profiles. Nothing here runs unless one of them is switched on."""
