"""How much decoding one request may cause."""

from contextvars import ContextVar
from dataclasses import dataclass

from mstar.errors import Aborted, BadRequest

MAX_REQUEST_PIXELS = 160_000_000


@dataclass
class Allowance:
    """A thread cannot be cancelled, so decoders check this before each piece of work."""

    pixels: int = 0
    abandoned: bool = False


ALLOWANCE: ContextVar[Allowance | None] = ContextVar("allowance", default=None)


def spend(pixels: int = 0) -> None:
    if allowance := ALLOWANCE.get():
        if allowance.abandoned:
            raise Aborted
        allowance.pixels += pixels
        if allowance.pixels > MAX_REQUEST_PIXELS:
            raise BadRequest(f"the pictures together have more than {MAX_REQUEST_PIXELS:,} pixels")
