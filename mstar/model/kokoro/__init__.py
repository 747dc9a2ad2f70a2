"""Kokoro: text to speech in one pass per sentence."""
