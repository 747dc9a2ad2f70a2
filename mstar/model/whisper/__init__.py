"""Whisper speech recognition and translation, with segment and word times."""
