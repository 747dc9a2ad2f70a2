"""Qwen3-TTS: a talker that writes codec frames, and the codec that turns them into sound."""
