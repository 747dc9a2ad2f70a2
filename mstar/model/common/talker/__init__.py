"""The talker that Qwen3-TTS and Qwen3-Omni share, which writes frames of codec codes."""
