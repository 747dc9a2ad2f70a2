"""The Python SDK. It imports no torch."""

from mstar.client.clients import AsyncMStarClient, MStarClient
from mstar.client.results import (
    AudioBuffer,
    AudioChunk,
    GenerateResult,
    ImageChunk,
    Segment,
    TensorChunk,
    TextChunk,
    Transcript,
    Word,
)

__all__ = [
    "AsyncMStarClient",
    "AudioBuffer",
    "AudioChunk",
    "GenerateResult",
    "ImageChunk",
    "MStarClient",
    "Segment",
    "TensorChunk",
    "TextChunk",
    "Transcript",
    "Word",
]
