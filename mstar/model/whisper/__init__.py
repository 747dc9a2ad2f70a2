"""Whisper speech recognition, for clips of up to 30 seconds."""
