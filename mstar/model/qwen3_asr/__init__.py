"""Qwen3-ASR speech recognition: an audio encoder spliced into a Qwen3 decoder."""
