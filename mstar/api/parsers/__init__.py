"""Finds structure, such as tool calls, in generated text."""
