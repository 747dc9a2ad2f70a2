"""The sound track of a file that FFmpeg reads, laid out on the file's clock."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import av
import numpy as np

from mstar.errors import BadRequest
from mstar.media.allowance import MAX_FRAME_PIXELS, spend
from mstar.media.buffer_file import BufferFile

_BLOCK_FRAMES = 1 << 15
_BAD_PACKET_SHARE, _SPARE_BAD_PACKETS = 0.05, 10
# Containers only: FFmpeg's playlist formats would open the files and URLs that they name.
_CONTAINERS = "mov,mp4,m4a,matroska,webm,aac,mp3,ogg,wav,flac,amr,asf,mpegts,avi,caf,flv,mpeg,ac3"
# FFmpeg only guesses the length of the others, from their first packets.
_STATE_THEIR_LENGTH = {"mp4", "webm", "ogg", "flac", "caf"}
# These store no times, so FFmpeg's count the packets.
_UNTIMED = {"mp3", "aac"}
# These count from zero, where a broadcast's clock starts anywhere.
_START_AT_ZERO = {"mp4", "webm"}
# Recorders' times wobble by less than this. A clock that goes further back was restarted.
_LEAST_GAP_SECONDS, _RESTART_SECONDS = 0.1, 1
# A longer jump is another clock, and a file that starts later is an excerpt.
_LONGEST_GAP_SECONDS, _LATEST_START_SECONDS = 3600, 60


class _Run(NamedTuple):
    number: int
    # The silent frames that go before it.
    gap: int
    rate: int


class SoundTrack:
    """The first one that can be decoded. Raises `av.FFmpegError` or `ValueError` if corrupt.

    `to_the_end` reads a WAV file past the size in its header.
    """

    def __init__(self, data: memoryview, label: str, to_the_end: bool) -> None:
        self._data, self._label = data, label
        self._options = {"format_whitelist": _CONTAINERS, "ignore_length": str(int(to_the_end))}

    def seconds(self, enough: float) -> float:
        """Without decoding. It may be wrong, but is only over `enough` if the sound is."""
        with self._open() as (container, stream):
            unit, names = float(stream.time_base or 0), set(container.format.name.split(","))
            if _UNTIMED & names:
                # Seeking passes over packets five times as fast as counting them.
                with contextlib.suppress(av.FFmpegError):
                    container.seek(round(enough / unit), stream=stream, any_frame=True)
                    return (next(container.demux(stream)).pts or 0) * unit
            stated = (stream.duration or 0) * unit or (container.duration or 0) / av.time_base
            # Recorders that cannot go back to the header leave any length in it.
            if _STATE_THEIR_LENGTH & names and 0 < stated <= enough:
                return stated
            seconds = 0.0
            for packet in _packets(container, stream):
                if (seconds := seconds + (packet.duration or 0) * unit) > enough:
                    break
            return seconds

    def blocks(self) -> Iterator[tuple[int, np.ndarray]]:
        """A rate, and float32 [frames, channels]. Where the track has a gap, they are silent."""
        with self._open() as (container, stream):
            placed = _in_runs(_frames(container, stream), _origin(container))
            for (_, gap, rate), run in itertools.groupby(placed, lambda pair: pair[0]):
                for start in range(0, gap, _BLOCK_FRAMES):
                    yield rate, np.zeros((min(_BLOCK_FRAMES, gap - start), 1), np.float32)
                resampler = av.AudioResampler("flt", frame_size=_BLOCK_FRAMES)
                for decoded in itertools.chain((frame for _, frame in run), [None]):
                    for frame in resampler.resample(decoded):
                        yield rate, frame.to_ndarray().reshape(frame.samples, -1)

    @contextlib.contextmanager
    def _open(self) -> Iterator[tuple[av.container.InputContainer, av.AudioStream]]:
        with av.open(
            BufferFile(self._data),
            "r",
            # Opening a video decodes a frame of it.
            options={"max_pixels": str(MAX_FRAME_PIXELS)},
            container_options=self._options,
            metadata_errors="ignore",
        ) as container:
            if not container.streams.audio:
                raise BadRequest(f"{self._label} has no sound track")
            # A phone's video may have a spatial track that only its maker can decode.
            stream = next((s for s in container.streams.audio if s.codec_context), None)
            if stream is None:
                raise BadRequest(f"{self._label} has its sound in an unknown codec")
            yield container, stream


def _origin(container: av.container.InputContainer) -> float | None:
    """The time on the file's clock at which a player starts. None if it has no clock."""
    names = set(container.format.name.split(","))
    if _UNTIMED & names or container.start_time is None:
        return None
    start = container.start_time / av.time_base
    alone = _START_AT_ZERO & names and not container.streams.video
    return 0 if alone and start <= _LATEST_START_SECONDS else start


def _in_runs(
    frames: Iterator[av.AudioFrame], clock: float | None
) -> Iterator[tuple[_Run, av.AudioFrame]]:
    """A run ends at a gap, and where files that differ in rate or channels were joined."""
    run, form = _Run(0, 0, 0), None
    for frame in frames:
        rate, time, gap = frame.sample_rate, frame.time, 0
        if time is not None and clock is not None:
            if not -_RESTART_SECONDS < time - clock < _LONGEST_GAP_SECONDS:
                clock = time
            elif time - clock > _LEAST_GAP_SECONDS:
                gap, clock = round((time - clock) * rate), time
        before, form = form, (rate, frame.layout.name, frame.format.name)
        if gap or form != before:
            run = _Run(run.number + 1, gap, rate)
        if clock is not None:
            clock += frame.samples / rate
        yield run, frame


def _packets(
    container: av.container.InputContainer, stream: av.AudioStream
) -> Iterator[av.Packet[av.AudioStream]]:
    for number, packet in enumerate(container.demux(stream)):
        if not number % 512:
            spend()
        yield packet


def _frames(
    container: av.container.InputContainer, stream: av.AudioStream
) -> Iterator[av.AudioFrame]:
    """As players do, it passes over a packet that does not decode, such as a tag between files."""
    good = bad = 0
    for packet in _packets(container, stream):
        try:
            yield from packet.decode()
            good += 1
        except av.FFmpegError:
            bad += 1
            if bad > _BAD_PACKET_SHARE * good + _SPARE_BAD_PACKETS:
                raise
