"""Small videos whose frames say which they are."""

import io
from fractions import Fraction

import av
import numpy as np

BITS = 12


def numbered(number, size):
    """The number in binary, as black and white stripes from left to right."""
    width, height = size
    bits = (number >> (np.arange(width) * BITS // width)) & 1
    return np.broadcast_to(255 * bits[None, :, None], (height, width, 3)).astype(np.uint8)


def number_of(picture):
    row = np.asarray(picture.convert("L"))[picture.height // 2]
    return sum(int(row[int((bit + 0.5) * len(row) / BITS)] > 127) << bit for bit in range(BITS))


def video(frames, kind="mp4", codec="libx264", *, rate=10, size=(96, 32), gop=12, **settings):
    """`frames` is a count of numbered frames, or pictures."""
    if isinstance(frames, int):
        frames = (numbered(number, size) for number in range(frames))
    file = io.BytesIO()
    with av.open(file, "w", kind, options=settings.get("options")) as container:
        stream = container.add_stream(codec, Fraction(rate))
        stream.width, stream.height = size
        stream.codec_context.gop_size = gop
        if codec == "libx264":
            stream.options = {"x264-params": "scenecut=0:bframes=2:b-adapt=0"}
        if aspect := settings.get("aspect"):
            stream.codec_context.sample_aspect_ratio = aspect
        if rotation := settings.get("rotation"):
            stream.set_display_rotation(rotation)
        for number, picture in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.asarray(picture), "rgb24")
            frame.pts = number
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file.getvalue()


def endless_video(frames=6000):
    """One key frame and a long run of copies of the next: quick to make, and slow to sample."""
    short = video(
        [np.zeros((1088, 1920, 3), np.uint8)] * 2, "avi", "mpeg4", rate=60, size=(1920, 1088)
    )
    file = io.BytesIO()
    with av.open(io.BytesIO(short)) as source, av.open(file, "w", "mp4") as container:
        stream = container.add_stream_from_template(source.streams.video[0])
        key, rest = (bytes(packet) for packet in source.demux() if packet.size)
        for number in range(frames):
            packet = av.Packet(rest if number else key)
            packet.stream, packet.time_base, packet.is_keyframe = (
                stream,
                Fraction(1, 60),
                not number,
            )
            packet.pts = packet.dts = number
            container.mux(packet)
    return file.getvalue()
