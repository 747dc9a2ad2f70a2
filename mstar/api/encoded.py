"""JSON that is too large to encode in one go, which would hold up the event loop."""

from collections.abc import Iterable, Iterator
from typing import Any

from msgspec import Raw
from msgspec.json import encode

# A multiple of three, so that slices in base64 can be joined.
SLICE_BYTES = 3 << 18


class Encoded:
    """Bytes in pieces, to be read once. In a document, it stands for a value."""

    def __init__(self, pieces: Iterable[bytes], size: int) -> None:
        self.pieces, self.size = pieces, size


class EncodedList(Encoded):
    """A JSON list whose entries are encoded as they come."""

    def __init__(self) -> None:
        self._entries: list[bytes] = []
        super().__init__(self._bracketed(self._entries), 2)

    def extend(self, entries: list[Any]) -> None:
        if entries:
            self._entries.append(b"," * bool(self._entries) + encode(entries)[1:-1])
            self.size += len(self._entries[-1])

    @staticmethod
    def _bracketed(entries: list[bytes]) -> Iterator[bytes]:
        yield b"["
        entries.reverse()
        while entries:
            yield entries.pop()
        yield b"]"


def in_slices(data: bytes) -> Encoded:
    starts = range(0, len(data), SLICE_BYTES)
    return Encoded((data[start : start + SLICE_BYTES] for start in starts), len(data))


def as_base64(data: bytes) -> bytes | Encoded:
    """For a document. Large data is encoded only as it is sent."""
    if len(data) <= SLICE_BYTES:
        return data

    def pieces() -> Iterator[bytes]:
        yield b'"'
        for piece in in_slices(data).pieces:
            yield encode(piece)[1:-1]
        yield b'"'

    return Encoded(pieces(), 2 + (len(data) + 2) // 3 * 4)


def encode_json(document: Any, template: bytes = b"%b") -> bytes | Encoded:
    """Plain bytes if they are few."""
    values: list[Encoded] = []

    def mark(value: Encoded) -> Raw:
        values.append(value)
        # No JSON text holds this byte.
        return Raw(b"\0")

    text = template % encode(document, enc_hook=mark)
    if not values:
        return text if len(text) <= SLICE_BYTES else in_slices(text)

    def pieces() -> Iterator[bytes]:
        first, *others = text.split(b"\0")
        yield first
        for value, following in zip(values, others, strict=True):
            yield from value.pieces
            yield following

    return Encoded(_gathered(pieces()), len(text) + sum(value.size - 1 for value in values))


def _gathered(pieces: Iterable[bytes]) -> Iterator[bytes]:
    gathered, size = [], 0
    for piece in pieces:
        gathered.append(piece)
        if (size := size + len(piece)) >= SLICE_BYTES:
            yield b"".join(gathered)
            gathered, size = [], 0
    yield b"".join(gathered)
