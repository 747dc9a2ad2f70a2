"""Any decoder that transformers has, run through its own modules."""
