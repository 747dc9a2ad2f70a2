"""Counts a request against `upload_memory_mb`, where another server has already received it."""

import contextlib
from collections.abc import Iterator

import numpy as np

from mstar.engine import Engine, Reservation
from mstar.errors import RequestError

# A file stays in the other server's message, in our copy of that, and decoded.
_COPIES = 4


@contextlib.contextmanager
def within_upload_memory(engine: Engine, request: object) -> Iterator[None]:
    """Raises a 503 if there is no room, since the request could only wait in memory."""
    reservation = Reservation(engine.upload_memory)
    if not reservation.resize(_COPIES * bytes_in(request)):
        raise RequestError("too many large requests are open (upload_memory_mb); retry later", 503)
    try:
        yield
    finally:
        reservation.release()


def bytes_in(value: object) -> int:
    """Roughly, of JSON or of named tensors."""
    if isinstance(value, str | bytes):
        return len(value)
    if isinstance(value, dict):
        return sum(map(bytes_in, value.values()))
    if isinstance(value, np.ndarray):
        return sum(map(len, value.flat)) if value.dtype == object else value.nbytes
    if isinstance(value, list) and value:
        # Token ids are not gone through one by one.
        is_numeric = isinstance(value[0], int | float)
        return 8 * len(value) if is_numeric else sum(map(bytes_in, value))
    return 0
