"""JSON and msgpack from clients, within limits that keep a hostile document cheap.

A body of the largest size could otherwise hold a hundred million empty lists, which take
gigabytes, and hold up the event loop for many seconds.
"""

import itertools
from typing import Any

import msgspec

MAX_VALUES, MAX_DEPTH = 1_000_000, 128
_TOO_DEEP = f"it is nested more than {MAX_DEPTH} levels deep"
_CONTAINERS = (dict, list, tuple)
# By msgpack's first byte: the bytes of a length that follows it, and any bytes after that.
_SIZED = {0xC4 + n: (1 << n, 0) for n in range(3)} | {0xC7 + n: (1 << n, 1) for n in range(3)}
_SIZED |= {0xD9 + n: (1 << n, 0) for n in range(3)}
# The bytes that follow it, in a value of a fixed size.
_FIXED = dict(zip(range(0xCA, 0xD9), (4, 8, 1, 2, 4, 8, 1, 2, 4, 8, 2, 3, 5, 9, 17), strict=True))
_FIXED |= {0xA0 + length: length for length in range(32)}


class Unreadable(ValueError):
    """The message says why, as a clause."""


def read_json(data: bytes | str, shape: Any = Any) -> Any:
    marks: Any = "[{," if isinstance(data, str) else b"[{,"
    opened = data.count(marks[0]) + data.count(marks[1])
    if len(data) > MAX_VALUES and opened + data.count(marks[2]) > MAX_VALUES:
        raise Unreadable(f"it has more than {MAX_VALUES:,} commas and brackets")
    return _decode(msgspec.json.decode, data, shape, may_be_deep=opened > MAX_DEPTH)


def read_msgpack(data: bytes, shape: Any = Any) -> Any:
    if len(data) > MAX_VALUES and _count_values(data) > MAX_VALUES:
        raise Unreadable(f"it has more than {MAX_VALUES:,} values")
    return _decode(msgspec.msgpack.decode, data, shape, may_be_deep=len(data) > MAX_DEPTH)


def _decode(decode: Any, data: bytes | str, shape: Any, may_be_deep: bool) -> Any:
    try:
        document = decode(data, type=shape)
    except RecursionError:
        raise Unreadable(_TOO_DEEP) from None
    # A TypeError is a msgpack map that has another as a key.
    except (msgspec.DecodeError, ValueError, TypeError, OverflowError) as error:
        raise Unreadable(str(error)) from None
    if may_be_deep:
        _check_depth(document)
    return document


def _check_depth(document: Any) -> None:
    """What only just fits the decoder's stack would overflow that of a template or a `repr`."""
    level = [document] if type(document) in _CONTAINERS else []
    for _ in range(MAX_DEPTH):
        inside = (itertools.chain(c, c.values()) if type(c) is dict else c for c in level if c)
        values = itertools.chain.from_iterable(inside)
        if not (level := [value for value in values if type(value) in _CONTAINERS]):
            return
    raise Unreadable(_TOO_DEEP)


def _count_values(data: bytes) -> int:
    """From the lengths that lists and maps state, until they pass the limit.

    msgspec has no such limit, and decodes 16 MiB of empty lists to 1.2 GiB.
    """
    stated, seen, at, end = 1, 0, 0, len(data)
    while seen < stated <= MAX_VALUES and at < end:
        first, at, seen = data[at], at + 1, seen + 1
        if 0x80 <= first < 0xA0:
            stated += (first & 15) << (first < 0x90)
        elif 0xDC <= first < 0xE0:
            size = 4 if first & 1 else 2
            stated += int.from_bytes(data[at : at + size]) << (first >= 0xDE)
            at += size
        elif first in _SIZED:
            size, more = _SIZED[first]
            at += size + more + int.from_bytes(data[at : at + size])
        else:
            at += _FIXED.get(first, 0)
    return stated
