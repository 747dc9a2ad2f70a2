"""The Triton Python backend."""
