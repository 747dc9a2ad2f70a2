"""Decides what each step runs. It imports no torch."""
