"""Qwen3-MoE text models."""
