"""What Qwen3-VL, Qwen3.5 and Qwen3-Omni share: the vision tower, its inputs and DeepStack."""
