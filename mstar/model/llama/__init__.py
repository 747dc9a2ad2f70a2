"""Llama, Qwen2 and Qwen3 text models."""
