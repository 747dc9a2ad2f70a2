"""A bad picture or video gets a 400 or is shown as far as it goes, and leaves the log alone."""

import contextlib
import random
import subprocess
import sys

import pytest

from mstar.errors import BadRequest
from mstar.media import video as videos
from mstar.media.image import decode_image
from mstar.protocol import Media
from tests.media.saved import quadrants
from tests.support.samples import encoded
from tests.support.videos import video


def damaged(file, count):
    draw = random.Random(0)
    for _ in range(count):
        at = draw.randrange(min(len(file), draw.choice([100, 10**9])))
        yield file[:at]
        yield file[:at] + draw.choice([bytes(4), b"\xff" * 4, draw.randbytes(4)]) + file[at + 4 :]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF"])
def test_damaged_pictures(kind, capsys):
    for file in damaged(encoded(quadrants(), kind), 20):
        with contextlib.suppress(BadRequest):
            assert decode_image(Media("image", file)).mode == "RGB"
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("kind", "codec"), [("mp4", "libx264"), ("webm", "libvpx"), ("avi", "mpeg4")]
)
def test_damaged_videos(kind, codec, capsys):
    for file in damaged(video(4, kind, codec), 20):
        with contextlib.suppress(BadRequest):
            assert videos.decode_video(Media("video", file), fps=10, max_frames=2).frames
    assert capsys.readouterr().err == ""


def test_whatever_reading_a_video_raises_is_the_files_fault(monkeypatch):
    monkeypatch.setattr(videos, "_read_index", lambda *_: None * 1)
    with pytest.raises(BadRequest, match="corrupt"):
        videos.decode_frames(Media("video", video(2)), 2)


def test_pillows_warnings_do_not_reach_the_log():
    """In a process of its own, since pytest resets the warning filters."""
    program = """
from mstar.media.image import *
try: decode_image(Media("image", b"II*\\0\\x08\\0\\0\\0\\x09\\0cut"))
except BadRequest: print("refused")
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, check=True)
    assert (done.stdout, done.stderr) == (b"refused\n", b"")
