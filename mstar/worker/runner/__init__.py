"""Executes what the scheduler has decided."""
