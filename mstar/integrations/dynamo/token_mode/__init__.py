"""Token mode, where the frontend applies the chat template, tokenizes and detokenizes."""
