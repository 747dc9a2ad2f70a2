"""How much decoding one request may cause."""

from contextvars import ContextVar
from dataclasses import dataclass

from mstar.errors import Aborted, BadRequest
from mstar.fair_queue import charge

MAX_REQUEST_PIXELS, MAX_FRAME_PIXELS = 160_000_000, 8192 * 4320
# Reaching a frame of a video means decoding those since its key frame. About 10,000 at 1080p.
MAX_VIDEO_PIXELS = 20_000_000_000
# Rough CPU times, by which large pictures queue apart before they are decoded.
_PIXEL_SECONDS, _VIDEO_PIXEL_SECONDS = 1e-8, 1e-9


@dataclass
class Allowance:
    """A thread cannot be cancelled, so decoders check this before each piece of work."""

    pixels: int = 0
    video_pixels: int = 0
    abandoned: bool = False


ALLOWANCE: ContextVar[Allowance | None] = ContextVar("allowance", default=None)


def spend(pixels: int = 0, *, video_pixels: int = 0) -> None:
    """`pixels` are kept, and `video_pixels` only passed through. It may wait, as `charge` does."""
    if allowance := ALLOWANCE.get():
        if allowance.abandoned:
            raise Aborted
        allowance.pixels += pixels
        if allowance.pixels > MAX_REQUEST_PIXELS:
            raise BadRequest(f"the pictures together have more than {MAX_REQUEST_PIXELS:,} pixels")
        allowance.video_pixels += video_pixels
        if allowance.video_pixels > MAX_VIDEO_PIXELS:
            raise BadRequest(
                f"sampling the videos means decoding more than {MAX_VIDEO_PIXELS:,} pixels; "
                "send smaller ones, or ask for fewer frames"
            )
        charge(pixels * _PIXEL_SECONDS + video_pixels * _VIDEO_PIXEL_SECONDS)
