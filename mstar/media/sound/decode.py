"""Recordings of any common format, rate and channel count."""

import contextlib
import importlib.util
import io
import itertools
import os
import re
import struct
import wave
from collections.abc import Iterable, Iterator

import numpy as np
import soundfile
import soxr

from mstar.errors import BadRequest
from mstar.fair_queue import charge
from mstar.media.allowance import spend
from mstar.media.buffer_file import BufferFile
from mstar.media.sound.joined_files import split_files, understates_length
from mstar.protocol import Media

_RATES = range(1_000, 768_001)
_BLOCK_SAMPLES = 1 << 19
_HEADER_BYTES, _TAG_BYTES = 4096, 512
_MOST_COPIED_BYTES = 8 << 20
# Full scale is 1, but some float files hold integers' values. Much more would overflow a spectrum.
_LOUDEST = 2.0**31
# A stream of speech may have a header on each piece.
_MOST_FILES = 20_000
# Channels that correlate below this would cancel each other.
_INVERTED = -0.3
_UNKNOWN_FRAMES = 1 << 48
_MP3 = re.compile(rb"ID3|\xff[\xe0-\xff]")
# Roughly what FFmpeg takes for a second of sound, by which long files queue apart from the start.
_DECODING_SECONDS = 0.002
# Lossy encoders pad a clip by a few frames, which should not push it over a limit.
PADDING_SECONDS = 0.1

# A sample rate, and mono float32 samples at that rate.
Block = tuple[int, np.ndarray]


def decode_audio(media: Media, sample_rate: int, max_seconds: float) -> np.ndarray:
    """Mono float32 samples. A file past the limit is refused before it is decoded."""
    samples = np.concatenate(list(resampled(sound_blocks(media, max_seconds), sample_rate)))
    return samples[: round(max_seconds * sample_rate)]


def sound_blocks(media: Media, max_seconds: float) -> Iterator[Block]:
    """The file a few seconds at a time, at its own rate, which may change."""
    seconds = 0.0
    for rate, block in _blocks(media, max_seconds):
        spend()
        _check_size(media, len(block), rate, max_seconds)
        _check_length(media, seconds := seconds + len(block) / rate, max_seconds)
        if not -_LOUDEST <= block.min() <= block.max() <= _LOUDEST:
            raise BadRequest(f"{media.label} holds samples that are not finite, or far too large")
        yield rate, block
    if not seconds:
        raise BadRequest(f"{media.label} holds no sound")


def resampled(blocks: Iterable[Block], sample_rate: int) -> Iterator[np.ndarray]:
    for rate, run in itertools.groupby(blocks, lambda block: block[0]):
        resampler = None if rate == sample_rate else soxr.ResampleStream(rate, sample_rate, 1)
        for _, block in run:
            yield resampler.resample_chunk(block) if resampler else block
        if resampler:
            yield resampler.resample_chunk(np.zeros(0, np.float32), last=True)


def _check_size(media: Media, frames: float, rate: int, max_seconds: float) -> None:
    if rate not in _RATES:
        raise BadRequest(f"{media.label} has a sample rate of {rate} Hz")
    _check_length(media, frames / rate, max_seconds)


def _check_length(media: Media, seconds: float, max_seconds: float) -> None:
    if seconds > max_seconds + PADDING_SECONDS:
        raise BadRequest(f"{media.label} is longer than the limit of {max_seconds:g} s")


def plain_samples(media: Media) -> Block | None:
    """The int16 samples of a whole mono 16-bit WAV file, the usual upload, where they lie."""
    data = media.data
    try:
        with wave.open(header := io.BytesIO(data[:_HEADER_BYTES])) as file:
            channels, width, rate, frames, *_ = file.getparams()
    except (wave.Error, EOFError, RuntimeError, struct.error):
        return None
    rest = len(data) - header.tell() - 2 * frames
    # What follows the samples may be more sound.
    if (channels, width) != (1, 2) or not frames or not 0 <= rest < _TAG_BYTES:
        return None
    return rate, np.frombuffer(data, "<i2", frames, header.tell())


def as_float(samples: np.ndarray) -> np.ndarray:
    if samples.dtype != np.int16:
        return samples
    scaled = samples.astype(np.float32)
    scaled *= 2**-15
    return scaled


def _blocks(media: Media, max_seconds: float) -> Iterator[Block]:
    if plain := plain_samples(media):
        rate, samples = plain
        _check_size(media, len(samples), rate, max_seconds)
        for start in range(0, len(samples), _BLOCK_SAMPLES):
            yield rate, as_float(samples[start : start + _BLOCK_SAMPLES])
        return
    for number, data in enumerate(split_files(memoryview(media.data))):
        if number == _MOST_FILES:
            raise BadRequest(f"{media.label} is more than {_MOST_FILES:,} files joined end to end")
        for rate, block in _file_blocks(media, data, max_seconds):
            yield rate, _mono(block)


def _file_blocks(media: Media, data: memoryview, max_seconds: float) -> Iterator[Block]:
    """libsndfile trusts a file's stated length, so FFmpeg takes those that state none or too
    little, and MP3s, whose length is often wrong. It also goes on where libsndfile gives up.
    """
    done, to_the_end = 0, understates_length(data)
    if to_the_end or _MP3.match(data):
        yield from _track_blocks(media, data, max_seconds, to_the_end)
        return
    with (
        contextlib.suppress(soundfile.SoundFileError),
        _as_file(data) as source,
        soundfile.SoundFile(source, closefd=False) as file,
    ):
        # An Opus file of a call has gaps in its clock, which libsndfile closes up.
        has_clock = file.subtype == "OPUS" and importlib.util.find_spec("av")
        if not (file.format == "MP3" or has_clock):
            if file.frames < _UNKNOWN_FRAMES:
                _check_size(media, file.frames, file.samplerate, max_seconds)
            frames = max(1, _BLOCK_SAMPLES // file.channels)
            while len(block := file.read(frames, "float32", always_2d=True)):
                done += len(block)
                yield file.samplerate, block
            if done:
                return
    for rate, block in _track_blocks(media, data, max_seconds, to_the_end):
        if done < len(block):
            yield rate, block[done:]
        done = max(0, done - len(block))


@contextlib.contextmanager
def _as_file(data: memoryview) -> Iterator[int | BufferFile]:
    """From a buffer, libsndfile reads 8 KiB a callback, and each waits for the interpreter's lock.

    A descriptor spares it that, at the price of a copy, which a long recording is not given.
    """
    if len(data) > _MOST_COPIED_BYTES:
        yield BufferFile(data)
        return
    with os.fdopen(os.memfd_create("audio"), "w+b", buffering=0) as file:
        file.write(data)
        file.seek(0)
        yield file.fileno()


def _track_blocks(
    media: Media, data: memoryview, max_seconds: float, to_the_end: bool
) -> Iterator[Block]:
    try:
        # Imported late, so that what libsndfile reads works on a host without it.
        import av
    except ImportError:
        raise BadRequest(
            f"{media.label} is no readable wav, flac or ogg, and other formats need the package "
            "'av', which this server lacks"
        ) from None
    from mstar.media.sound.track import SoundTrack

    track = SoundTrack(data, media.label, to_the_end)
    try:
        # An encoder's padding counts here, so the exact check is left to the decoding.
        _check_length(media, (seconds := track.seconds(max_seconds + 2)) - 1, max_seconds)
        charge(seconds * _DECODING_SECONDS)
        yield from track.blocks()
    except (av.FFmpegError, ValueError):
        raise BadRequest(f"{media.label} is corrupt, or not a known audio format") from None


def _mono(samples: np.ndarray) -> np.ndarray:
    """The mean of [frames, channels], with any channel that is upside down turned over.

    `einsum` is many times as fast as `mean` on such short rows, and wakes no BLAS threads.
    """
    frames, channels = samples.shape
    if channels == 1:
        return samples[:, 0]
    with np.errstate(invalid="ignore"):
        some = samples[:: frames // 4096 + 1].T.astype(float, order="C")
        some -= some.mean(1, keepdims=True)
        powers = np.einsum("ij,ij->i", some, some)
        shared = np.einsum("ij,j->i", some, some[powers.argmax()])
        inverted = shared < _INVERTED * np.sqrt(powers * powers.max())
    if inverted.any():
        # The first channel keeps its sign, so that blocks agree.
        samples = samples * np.where(inverted == inverted[0], 1, -1).astype(np.float32)
    return np.einsum("ij->i", samples) / np.float32(channels)
