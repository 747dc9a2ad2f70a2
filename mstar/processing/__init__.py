"""Checkpoints, tokenizers and text, as a model's `prepare` needs them. It imports no torch."""
