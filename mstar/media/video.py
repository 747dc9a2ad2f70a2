"""Evenly spaced frames of a video, as a player would show them.

One pass reads the packets without decoding them, since headers misstate the length or omit it. A
second decodes only from the key frame before each wanted frame, and keeps nothing else.
"""

import bisect
import contextlib
import io
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from PIL import Image

from mstar.errors import BadRequest, RequestError
from mstar.media.allowance import MAX_FRAME_PIXELS, spend
from mstar.media.buffer_file import BufferFile
from mstar.media.image import MAX_SIDE
from mstar.protocol import Media

MAX_SECONDS, MAX_FRAMES = 3600, 216_000
# Containers only: FFmpeg's playlist formats would open the files and URLs that they name.
_CONTAINERS = "mov,mp4,matroska,webm,avi,mpegts,flv,ogg,gif,asf,mpeg"
_USUAL_RATE = 25

# Width and height.
Size = tuple[int, int]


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
    # When each frame is first shown, if every packet says.
    times: list[float] = field(default_factory=list)

    def by_number(self, count: int) -> dict[int, list[float]]:
        """Evenly spaced frames. Each has the earliest second of each part that it stands for."""
        return {number: [0.0] for number in evenly_spaced(sum(self.runs), count)}

    def by_time(self, count: int) -> dict[int, list[float]]:
        """The same by the clock. At a varying rate, a frame that stays up may come repeatedly."""
        usual = self.seconds / sum(self.runs)
        if all(abs(time - number * usual) < usual for number, time in enumerate(self.times)):
            return self.by_number(count)
        wanted, length = defaultdict(list), self.seconds / count
        for part in range(count):
            wanted[bisect.bisect(self.times, (part + 0.5) * length) - 1].append(part * length)
        return wanted


def decode_video(
    media: Media, *, fps: float, max_frames: int, longest_edge: int | None = None
) -> Video:
    """`fps` frames for each second, or `max_frames` if that is fewer.

    Those that do not decode are left out. Those larger than `longest_edge` are scaled down to it.
    """

    def count(total: int, seconds: float) -> int:
        return max(1, min(max_frames, total, round(seconds * fps)))

    def choose(index: _Index) -> dict[int, list[float]]:
        return index.by_time(count(sum(index.runs), index.seconds))

    def fitted(width: float, height: float) -> Size:
        scale = min(1.0, longest_edge / max(width, height)) if longest_edge else 1.0
        return max(1, round(width * scale)), max(1, round(height * scale))

    if (frames := _read_array(media)) is None:
        return _decode(media, choose, fitted, "AREA")
    total, height, width, _ = frames.shape
    seconds, size = total / _USUAL_RATE, fitted(width, height)
    numbers = evenly_spaced(total, count(total, seconds))
    spend(len(numbers) * size[0] * size[1])
    pictures = [Image.fromarray(frames[n]).resize(size, Image.Resampling.BOX) for n in numbers]
    return Video(pictures, [number / _USUAL_RATE for number in numbers], seconds)


def decode_frames(media: Media, max_frames: int, shortest_edge: int | None = None) -> np.ndarray:
    """All the frames or `max_frames` of them, as uint8 [frames, height, width, 3].

    `shortest_edge` saves memory: the decoder scales larger frames down to it. Those of a .npy file
    stay as they are, and are not copied if all are wanted.
    """

    def fitted(width: float, height: float) -> Size:
        shortest = min(width, height)
        edge = min(shortest, shortest_edge or shortest)
        return max(1, int(edge * width / shortest)), max(1, int(edge * height / shortest))

    if (frames := _read_array(media)) is not None:
        spend(min(len(frames), max_frames) * frames.shape[1] * frames.shape[2])
        if len(frames) <= max_frames:
            return frames
        return frames[evenly_spaced(len(frames), max_frames)]
    pictures = _decode(
        media, lambda index: index.by_number(min(sum(index.runs), max_frames)), fitted, "BILINEAR"
    ).frames
    # A stream may change its size midway.
    size = pictures[0].size
    spend(sum(picture.size != size for picture in pictures) * size[0] * size[1])
    return np.stack([np.asarray(p if p.size == size else p.resize(size)) for p in pictures])


def evenly_spaced(total: int, count: int) -> list[int]:
    """Each stands for an equal part of `range(total)`, and comes from that part's middle."""
    return [(2 * part + 1) * total // (2 * count) for part in range(count)]


def _read_array(media: Media) -> np.ndarray | None:
    """A view of a .npy upload, or else None. Only the header is parsed, so nothing is unpickled."""
    if not media.data.startswith(b"\x93NUMPY"):
        return None
    file, npy = io.BytesIO(media.data), np.lib.format
    try:
        is_first_version = npy.read_magic(file) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        shape, by_columns, dtype = read_header(file)
    except Exception:
        # The header is a Python literal, and a damaged one can raise nearly anything.
        raise BadRequest(f"{media.label} is a corrupt .npy file") from None
    if dtype != np.uint8 or len(shape) != 4 or shape[3] != 3 or min(shape) < 1:
        raise BadRequest(
            f"{media.label} must be uint8 [frames, height, width, 3], not {dtype} {list(shape)}"
        )
    if shape[1] * shape[2] > MAX_FRAME_PIXELS or max(shape[1:3]) > MAX_SIDE:
        raise BadRequest(
            f"{media.label} has frames of over {MAX_FRAME_PIXELS:,} pixels, "
            f"or {MAX_SIDE:,} on a side"
        )
    if len(media.data) - file.tell() != math.prod(shape):
        raise BadRequest(f"{media.label} does not hold the {list(shape)} values that it states")
    flat = np.frombuffer(media.data, np.uint8, offset=file.tell())
    return flat.reshape(shape, order="F" if by_columns else "C")


def _decode(
    media: Media,
    choose: Callable[[_Index], dict[int, list[float]]],
    fitted: Callable[[float, float], Size],
    scaler: str,
) -> Video:
    """`choose` says which frames are wanted, and `fitted` at what size."""
    # Imported late, as most processes never see a video. Its absence is no fault of the file.
    import av  # noqa: F401

    try:
        with _video_stream(media) as stream:
            index = _read_index(media, stream)
        total, wanted = sum(index.runs), choose(index)
        video = Video([], [], index.seconds)
        with _video_stream(media) as stream:
            for number, frame in _decode_wanted(stream, index.runs, set(wanted)):
                picture = _to_picture(frame, stream, fitted, scaler)
                guess = number * index.seconds / total
                shown = guess if frame.time is None else frame.time - index.start
                for earliest in wanted.get(number, [0.0]):
                    spend(picture.width * picture.height)
                    video.frames.append(picture)
                    video.times.append(max(shown, earliest))
    except RequestError:
        raise
    except Exception:
        # A damaged file can raise nearly anything, as when a header leaves a field unset.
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
        BufferFile(media.data),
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
    stamps: list[int] = []
    count = last_duration = 0
    for count, packet in enumerate(_packets(stream), 1):
        if count > MAX_FRAMES:
            raise BadRequest(f"{media.label} has more than {MAX_FRAMES:,} frames")
        if packet.is_keyframe or not runs:
            runs.append(0)
        # A clip that was trimmed without encoding it again keeps packets that are never shown.
        if not packet.is_discard:
            runs[-1] += 1
            if (stamp := packet.dts if packet.pts is None else packet.pts) is not None:
                stamps.append(stamp)
                # Only the last is a time on screen: mp4 states durations in decoding order.
                last_duration = packet.duration or 0
    if not sum(runs):
        raise BadRequest(f"{media.label} has no frames")
    first, last = min(stamps, default=0), max(stamps, default=0) + last_duration
    if first < last:
        unit = stream.time_base
        index = _Index(runs, float(first * unit), float((last - first) * unit))
        if len(stamps) == sum(runs):
            index.times = ((np.sort(stamps) - first) * float(unit)).tolist()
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


def _to_picture(
    frame: Any, stream: Any, fitted: Callable[[float, float], Size], scaler: str
) -> Image.Image:
    # Some formats have pixels that are not square.
    aspect = min(4.0, max(0.25, float(stream.sample_aspect_ratio or 1)))
    width, height = fitted(frame.width * aspect, frame.height)
    picture = frame.to_image(width=width, height=height, interpolation=scaler)
    turn = 90 * round(frame.rotation / 90)
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is not None:
        a, b, _, c, d = np.frombuffer(matrix, np.int32)[:5].tolist()
        # A front camera's mirror image. The angle then is that of the frame turned over.
        if a * d < b * c:
            picture = picture.transpose(Image.Transpose.FLIP_TOP_BOTTOM)
    return picture.rotate(turn, expand=True)
