"""Measures a running server over HTTP, beside the hardware's floor and a baseline."""
