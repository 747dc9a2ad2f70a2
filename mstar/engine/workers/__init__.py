"""Starts, watches and stops the worker processes."""
