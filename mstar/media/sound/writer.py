"""Audio files that are written as their samples arrive."""

import contextlib
import io
import weakref
from collections.abc import Callable
from fractions import Fraction
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple

import numpy as np
import soxr

from mstar.media.sound.live import wav_header

AudioFormat = Literal["mp3", "opus", "aac", "flac", "wav", "pcm"]
MEDIA_TYPES: dict[AudioFormat, str] = {
    "mp3": "audio/mpeg",
    "opus": "audio/ogg",
    "aac": "audio/aac",
    "flac": "audio/flac",
    "wav": "audio/wav",
    "pcm": "audio/pcm",
}
# Bare samples cannot state their rate, and OpenAI's clients assume this one.
_PCM_RATE = 24_000
_OPEN_ENDED = 0xFFFFFFFF
_STRETCH_STEP = 1024


class _Codec(NamedTuple):
    container: str
    name: str
    bit_rate: int


_CODECS = {
    "mp3": _Codec("mp3", "libmp3lame", 96_000),
    "opus": _Codec("ogg", "libopus", 48_000),
    "aac": _Codec("adts", "aac", 96_000),
    "flac": _Codec("flac", "flac", 0),
}


class AudioWriter:
    """Takes mono 16-bit PCM. What `write` and then `finish` return, joined, is the file.

    A `streamed` file comes out as it is made, and its header states no length. Any other comes
    whole from `finish`. `speed` changes the tempo and keeps the pitch.
    """

    def __init__(self, kind: AudioFormat, sample_rate: int, speed: float, streamed: bool) -> None:
        self._stages: list[Callable[[np.ndarray, bool], np.ndarray]] = []
        if speed != 1:
            self._stages.append(_Stretcher(sample_rate, speed).convert)
        rate = _rate_for(kind, sample_rate)
        if rate != sample_rate:
            self._stages.append(soxr.ResampleStream(sample_rate, rate, 1, "int16").resample_chunk)
        self._file = (
            _Compressed(_CODECS[kind], rate, streamed)
            if kind in _CODECS
            else _Plain(kind == "wav", rate, streamed)
        )

    def write(self, pcm: bytes) -> bytes:
        return self._advance(np.frombuffer(pcm, "<i2"), last=False)

    def finish(self) -> bytes:
        return self._advance(np.empty(0, "<i2"), last=True)

    def _advance(self, samples: np.ndarray, last: bool) -> bytes:
        for stage in self._stages:
            samples = stage(samples, last)
        return self._file.add(samples, last)


def _rate_for(kind: AudioFormat, sample_rate: int) -> int:
    if kind not in _CODECS:
        return _PCM_RATE if kind == "pcm" else sample_rate
    offered = _av().Codec(_CODECS[kind].name, "w").audio_rates
    if not offered:
        return sample_rate
    return min((rate for rate in offered if rate >= sample_rate), default=max(offered))


def _av() -> Any:
    """Imported late, as it is large and plain samples need none of it."""
    import av

    return av


def _frame(samples: np.ndarray, rate: int, start: int) -> Any:
    frame = _av().AudioFrame.from_ndarray(samples[None], format="s16", layout="mono")
    frame.sample_rate, frame.time_base, frame.pts = rate, Fraction(1, rate), start
    return frame


class _Stretcher:
    def __init__(self, rate: int, speed: float) -> None:
        self._rate, self._speed = rate, speed
        self._read = self._given = 0
        graph = self._graph = _av().filter.Graph()
        graph.threads = 1
        # One filter goes no slower than half, and above double it skips sound.
        tempos = [speed] if 0.5 <= speed <= 2 else [speed**0.5] * 2
        graph.link_nodes(
            graph.add_abuffer(
                sample_rate=rate, format="s16", layout="mono", time_base=Fraction(1, rate)
            ),
            *(graph.add("atempo", f"{tempo:.9f}") for tempo in tempos),
            graph.add("abuffersink"),
        ).configure()

    def convert(self, samples: np.ndarray, last: bool) -> np.ndarray:
        start = self._read
        self._read += len(samples)
        if last:
            # The filter drops part of its last window, so silence pushes the sound out instead.
            samples = np.concatenate([samples, np.zeros(self._rate, "<i2")])
        parts = [samples[:0]]
        # It holds back as much as it is given at once.
        for at in range(0, len(samples), _STRETCH_STEP):
            self._graph.push(_frame(samples[at : at + _STRETCH_STEP], self._rate, start + at))
            with contextlib.suppress(BlockingIOError):
                while True:
                    parts.append(self._graph.pull().to_ndarray()[0])
        stretched = np.concatenate(parts)
        if last:
            return stretched[: max(0, round(self._read / self._speed) - self._given)]
        self._given += len(stretched)
        return stretched


class _Plain:
    def __init__(self, wav: bool, rate: int, streamed: bool) -> None:
        self._owes_header, self._rate, self._streamed = wav, rate, streamed
        self._data = bytearray()

    def add(self, samples: np.ndarray, last: bool) -> bytes:
        self._data += samples.tobytes()
        if not (last or (self._streamed and self._data)):
            return b""
        data, self._data = self._data, bytearray()
        header = b""
        if self._owes_header:
            header = wav_header(self._rate, _OPEN_ENDED if self._streamed else len(data))
            self._owes_header = False
        return header + data


class _Compressed:
    def __init__(self, codec: _Codec, rate: int, streamed: bool) -> None:
        self._rate, self._written = rate, 0
        self._streamed, self._file = streamed, io.BytesIO()
        # A file that cannot seek tells FFmpeg to leave lengths open.
        sink = SimpleNamespace(write=self._file.write) if streamed else self._file
        # Ogg would otherwise hold back a second of sound.
        promptly = {"flush_packets": "1", "page_duration": "20000"} if streamed else {}
        self._container = _av().open(sink, "w", codec.container, container_options=promptly)
        # An open container is in a cycle, which would hold megabytes after an abort. Closing it
        # any sooner could race with a thread that is still writing.
        weakref.finalize(self, self._container.close)
        self._stream = self._container.add_stream(codec.name, rate, layout="mono")
        self._stream.bit_rate = codec.bit_rate

    def add(self, samples: np.ndarray, last: bool) -> bytes:
        if last and not self._written and not len(samples):
            # Players refuse a file with no frame in it.
            samples = np.zeros(self._rate // 10, "<i2")
        if len(samples):
            self._container.mux(self._stream.encode(_frame(samples, self._rate, self._written)))
            self._written += len(samples)
        if last:
            self._container.mux(self._stream.encode(None))
            self._container.close()
        if not (last or self._streamed):
            return b""
        data = self._file.getvalue()
        self._file.truncate(self._file.seek(0))
        return data
