"""What the SDK returns."""

import base64
import os
import wave
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from mstar.errors import RequestError


@dataclass
class TextChunk:
    text: str


@dataclass
class ImageChunk:
    # A PNG file.
    data: bytes


@dataclass
class AudioChunk:
    pcm: bytes
    sample_rate: int


@dataclass
class TensorChunk:
    array: np.ndarray
    modality: str


Event = TextChunk | ImageChunk | AudioChunk | TensorChunk


def to_event(line: dict[str, Any]) -> Event | None:
    """None for a chunk that carries only metadata. Raises for an error."""
    modality, data, metadata = line["modality"], base64.b64decode(line["data"]), line["metadata"]
    if modality == "error":
        raise RequestError(data.decode(), metadata["status"])
    if not data:
        return None
    if modality == "text":
        return TextChunk(data.decode())
    if modality == "image":
        return ImageChunk(data)
    if modality == "audio":
        return AudioChunk(data, metadata["sample_rate"])
    array = np.frombuffer(data, metadata.get("dtype", "float32")).reshape(metadata["shape"])
    return TensorChunk(array.copy(), modality)


@dataclass
class AudioBuffer:
    """Mono 16-bit PCM. Its length is in samples."""

    pcm: bytes
    sample_rate: int
    # "length" if the speech was cut.
    finish_reason: str = "stop"

    def __len__(self) -> int:
        return len(self.pcm) // 2

    def __repr__(self) -> str:
        return f"<AudioBuffer: {self.seconds:.2f} s at {self.sample_rate} Hz>"

    @property
    def seconds(self) -> float:
        return len(self) / self.sample_rate

    def to_numpy(self) -> np.ndarray:
        """Float32 between -1 and 1."""
        return np.frombuffer(self.pcm, "<i2").astype(np.float32) / 32768

    def to_wav(self, path: str | Path | BinaryIO) -> None:
        with wave.open(os.fspath(path) if isinstance(path, os.PathLike) else path, "wb") as file:
            file.setparams((1, 2, self.sample_rate, len(self), "NONE", ""))
            file.writeframes(self.pcm)


@dataclass
class Segment:
    """Times are seconds from the start of the recording."""

    text: str
    start: float
    end: float


@dataclass
class Word:
    text: str
    start: float
    end: float


class Transcript(str):
    """The text itself. The rest is filled in when timestamps are asked for."""

    language: str | None
    duration: float | None
    segments: list[Segment]
    words: list[Word]

    @property
    def text(self) -> str:
        return str(self)


class GenerateResult:
    """A whole reply. `raw` has its chunks as the server sent them."""

    def __init__(self, raw: list[dict[str, Any]]) -> None:
        events = [to_event(line) for line in raw]
        sounds = [event for event in events if isinstance(event, AudioChunk)]
        self.raw = raw
        self.text = "".join(event.text for event in events if isinstance(event, TextChunk))
        self.reasoning = "".join(line["metadata"].get("reasoning", "") for line in raw)
        self.images = [event.data for event in events if isinstance(event, ImageChunk)]
        self.tensors = [event.array for event in events if isinstance(event, TensorChunk)]
        self.finish_reason: str = raw[-1]["metadata"]["finish_reason"]
        pcm = b"".join(sound.pcm for sound in sounds)
        self.audio = AudioBuffer(pcm, sounds[0].sample_rate, self.finish_reason) if sounds else None
        self.usage: dict[str, Any] = raw[-1]["metadata"]["usage"]

    def save_image(self, path: str | Path) -> None:
        if not self.images:
            raise ValueError("the reply has no image")
        Path(path).write_bytes(self.images[0])

    def save_audio(self, path: str | Path) -> None:
        if self.audio is None:
            raise ValueError("the reply has no audio")
        self.audio.to_wav(path)
