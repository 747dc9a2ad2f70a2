"""The vision tower that Qwen3.5 and Qwen3-Omni share, with its inputs and their positions."""
