"""Qwen3-VL, dense or with a mixture of experts."""
