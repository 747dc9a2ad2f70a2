"""The Llama-style decoder, and how it serves text."""
