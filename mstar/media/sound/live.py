"""Sound that arrives in pieces, treated as the one recording that they make."""

import struct
from typing import Any

import numpy as np
import soxr

from mstar.errors import BadRequest
from mstar.media.sound.decode import sound_blocks
from mstar.protocol import Media

_NO_SAMPLES = np.zeros(0, np.float32)
# That of a WAV file of mono 16-bit samples. Its seventh field is the rate.
_HEADER = struct.Struct("<4sI8sIHHIIHH4sI")
_BRIEF_RATES, _BRIEF_SECONDS = range(8_000, 96_001), 0.25


def wav_header(rate: int, size: int) -> bytes:
    """For `size` bytes of mono 16-bit samples."""
    whole = min(36 + size, 0xFFFFFFFF)
    return _HEADER.pack(b"RIFF", whole, b"WAVEfmt ", 16, 1, 1, rate, 2 * rate, 2, 16, b"data", size)


def pcm_file(pcm: bytes, rate: int) -> bytes:
    """Bare mono 16-bit samples as a WAV file, with no call to libsndfile."""
    return wav_header(rate, len(pcm)) + pcm


def brief_rate(part: str | Media) -> int | None:
    """The rate of a moment of plain samples, as a microphone sends. None for anything else."""
    if isinstance(part, str) or len(part.data) <= _HEADER.size or len(part.data) % 2:
        return None
    rate, size = _HEADER.unpack_from(part.data)[6], len(part.data) - _HEADER.size
    if rate not in _BRIEF_RATES or size > 2 * rate * _BRIEF_SECONDS:
        return None
    return rate if part.data.startswith(wav_header(rate, size)) else None


class Resampler:
    """Leaves no seams between pieces, for which it holds back their last few milliseconds."""

    def __init__(self, sample_rate: int) -> None:
        self._target = self._source = sample_rate
        self._stream: Any = None

    def add(self, sample_rate: int, samples: np.ndarray) -> np.ndarray:
        """Float32 in and out."""
        held = _NO_SAMPLES if sample_rate == self._source else self.finish()
        self._source = sample_rate
        if sample_rate != self._target:
            self._stream = self._stream or soxr.ResampleStream(sample_rate, self._target, 1)
            samples = self._stream.resample_chunk(samples)
        return np.concatenate([held, samples])

    def finish(self) -> np.ndarray:
        stream, self._stream = self._stream, None
        return stream.resample_chunk(_NO_SAMPLES, last=True) if stream else _NO_SAMPLES


class SoundFrames:
    """Cuts one call's sound into float32 frames, the same however it was divided into pieces.

    `max_seconds` limits each piece, since a small file can hold hours of silence.
    """

    def __init__(self, sample_rate: int, frame_samples: int, max_seconds: float = 3600) -> None:
        self._resampler = Resampler(sample_rate)
        self._size = frame_samples
        self._max_seconds = max_seconds
        self._rest = _NO_SAMPLES

    def read(self, part: str | Media) -> list[np.ndarray]:
        if isinstance(part, str) or part.modality != "audio":
            raise BadRequest("only sound can be added to this stream")
        if rate := brief_rate(part):
            samples = np.frombuffer(part.data, "<i2", offset=_HEADER.size)
            return self.add(rate, samples * np.float32(2**-15))
        blocks = sound_blocks(part, self._max_seconds)
        return [frame for block in blocks for frame in self.add(*block)]

    def add(self, sample_rate: int, samples: np.ndarray) -> list[np.ndarray]:
        return self._cut(self._resampler.add(sample_rate, samples))

    def finish(self) -> list[np.ndarray]:
        """What is left, with silence to fill the last frame."""
        tail = self._resampler.finish()
        return self._cut(np.pad(tail, (0, -(len(self._rest) + len(tail)) % self._size)))

    def _cut(self, samples: np.ndarray) -> list[np.ndarray]:
        samples = np.concatenate([self._rest, samples])
        whole = len(samples) - len(samples) % self._size
        self._rest = samples[whole:].copy()
        return list(samples[:whole].reshape(-1, self._size))
