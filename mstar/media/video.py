"""Evenly spaced frames of a video, as a player would show them.

One pass reads the packets without decoding them, since headers misstate the length or omit it. A
second decodes only from the key frame before each wanted frame, and keeps nothing else.
"""

import contextlib
import io
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from PIL import Image

from mstar.errors import BadRequest
from mstar.media.allowance import spend
from mstar.protocol import Media

MAX_SECONDS, MAX_FRAMES, MAX_FRAME_PIXELS = 3600, 216_000, 8192 * 4320
# Containers only: FFmpeg's playlist formats would open the files and URLs that they name.
_CONTAINERS = "mov,mp4,matroska,webm,avi,mpegts,flv,ogg,gif"
_USUAL_RATE = 25


@dataclass
class Video:
    # Upright RGB pictures, and the second at which each is shown.
    frames: list[Image.Image]
    times: list[float]
    seconds: float


@dataclass
class _Index:
    # The number of frames in each run that starts with a key frame.
    runs: list[int]
    start: float
    seconds: float


def decode_video(
    media: Media, *, fps: float, max_frames: int, longest_edge: int | None = None
) -> Video:
    """`fps` frames for each second, or `max_frames` if that is fewer.

    Those that do not decode are left out. Those larger than `longest_edge` are scaled down to it.
    """
    # Imported late, as most processes never see a video.
    import av

    try:
        with _video_stream(media) as stream:
            index = _read_index(media, stream)
        total = sum(index.runs)
        count = max(1, min(max_frames, total, round(index.seconds * fps)))
        # Each stands for an equal part of the video, and comes from that part's middle.
        wanted = {(2 * part + 1) * total // (2 * count) for part in range(count)}
        video = Video([], [], index.seconds)
        with _video_stream(media) as stream:
            for number, frame in _decode_wanted(stream, index.runs, wanted):
                video.frames.append(_to_picture(frame, stream, longest_edge))
                guess = number * index.seconds / total
                video.times.append(guess if frame.time is None else frame.time - index.start)
    except (av.FFmpegError, ValueError):
        raise BadRequest(f"{media.label} is corrupt, or not a known video format") from None
    if not video.frames:
        raise BadRequest(f"{media.label} has no frame that can be decoded")
    return video


@contextlib.contextmanager
def _video_stream(media: Media) -> Iterator[Any]:
    import av

    # Decoders enforce this one, also while the file is probed and if the size changes midway.
    limit = {"max_pixels": str(MAX_FRAME_PIXELS)}
    with av.open(
        io.BytesIO(media.data),
        "r",
        options=limit,
        container_options={"format_whitelist": _CONTAINERS},
        metadata_errors="ignore",
    ) as container:
        stream = container.streams.best("video")
        if not isinstance(stream, av.VideoStream) or not stream.codec_context:
            raise BadRequest(f"{media.label} has no picture track in a known codec")
        if not 0 < stream.width * stream.height <= MAX_FRAME_PIXELS:
            raise BadRequest(
                f"{media.label} is corrupt, or has frames of over {MAX_FRAME_PIXELS:,} pixels"
            )
        stream.codec_context.options = limit
        # One request's video should take one core.
        stream.codec_context.thread_count = 1
        yield stream


def _packets(stream: Any) -> Iterator[Any]:
    """Those up to the end, or up to where the file is cut off."""
    import av

    with contextlib.suppress(av.FFmpegError):
        for packet in stream.container.demux(stream):
            spend()
            if packet.size:
                yield packet


def _read_index(media: Media, stream: Any) -> _Index:
    runs: list[int] = []
    first, last, count = float("inf"), float("-inf"), 0
    for count, packet in enumerate(_packets(stream), 1):
        if count > MAX_FRAMES:
            raise BadRequest(f"{media.label} has more than {MAX_FRAMES:,} frames")
        if packet.is_keyframe or not runs:
            runs.append(0)
        # A clip that was trimmed without encoding it again keeps packets that are never shown.
        if not packet.is_discard:
            runs[-1] += 1
            if (stamp := packet.dts if packet.pts is None else packet.pts) is not None:
                first, last = min(first, stamp), max(last, stamp + (packet.duration or 0))
    if not sum(runs):
        raise BadRequest(f"{media.label} has no frames")
    if first < last:
        index = _Index(
            runs, float(first * stream.time_base), float((last - first) * stream.time_base)
        )
    else:
        index = _Index(runs, 0.0, count / float(stream.guessed_rate or _USUAL_RATE))
    if index.seconds > MAX_SECONDS:
        raise BadRequest(f"{media.label} is longer than the limit of {MAX_SECONDS} s")
    return index


def _decode_wanted(stream: Any, runs: list[int], wanted: set[int]) -> Iterator[tuple[int, Any]]:
    """Each wanted frame with its number. If its run ends short, the run's last frame stands in."""
    starts = [0, *itertools.accumulate(runs)]
    current = -1

    def run_number(packet: Any) -> int:
        nonlocal current
        current += packet.is_keyframe or current < 0
        return current

    ahead = sorted(wanted, reverse=True)
    for run, packets in itertools.groupby(_packets(stream), run_number):
        if not ahead:
            return
        if ahead[-1] >= starts[run + 1]:
            continue
        spare = None
        for number, frame in enumerate(_decode_run(stream, packets), starts[run]):
            spare = number, frame
            if number == ahead[-1]:
                ahead.pop()
                yield spare
                spare = None
                if not ahead or ahead[-1] >= starts[run + 1]:
                    break
        while ahead and ahead[-1] < starts[run + 1]:
            ahead.pop()
        if spare:
            yield spare


def _decode_run(stream: Any, packets: Iterator[Any]) -> Iterator[Any]:
    import av

    codec = stream.codec_context
    codec.flush_buffers()
    # None drains the frames that the decoder holds back to put them in order.
    for packet in itertools.chain(packets, [None]):
        spend(video_pixels=codec.width * codec.height)
        try:
            frames = stream.decode(packet)
        except av.FFmpegError:
            continue
        yield from frames


def _to_picture(frame: Any, stream: Any, longest_edge: int | None) -> Image.Image:
    # Some formats have pixels that are not square.
    aspect = min(4.0, max(0.25, float(stream.sample_aspect_ratio or 1)))
    size = frame.width * aspect, frame.height
    scale = min(1.0, longest_edge / max(size)) if longest_edge else 1.0
    width, height = (max(1, round(side * scale)) for side in size)
    spend(width * height)
    picture = frame.to_image(width=width, height=height, interpolation="AREA")
    return picture.rotate(90 * round(frame.rotation / 90), expand=True)
