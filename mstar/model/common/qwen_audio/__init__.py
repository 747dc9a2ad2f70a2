"""The audio encoder that Qwen3-ASR and Qwen3-Omni share."""
