"""openpi's messages: msgpack, in which an array is a map of its bytes, its type and its shape."""

import re
import sys
from typing import Any

import msgspec
import numpy as np

from mstar.config.documents import Unreadable, read_msgpack
from mstar.errors import BadRequest

_ARRAY, _SCALAR = b"__ndarray__", b"__npgeneric__"
# Numbers, and the strings that a prompt may be.
_DTYPE = re.compile(r"[<>|](b1|[iu][1248]|f[248]|[US]\d{1,6})")
_MAX_DEPTH, _MAX_ENTRIES, _MAX_KEY = 4, 1024, 256


def encode(message: dict[str, Any]) -> bytes:
    return msgspec.msgpack.encode(message, enc_hook=_describe_array)


def decode(frame: bytes | str) -> dict[str, Any]:
    """A flat map, with the keys of nested ones joined by "/". Lone values are plain data."""
    if isinstance(frame, str):
        raise BadRequest("an observation is a msgpack map in a binary frame, not text")
    try:
        message = read_msgpack(frame, dict)
    except Unreadable as error:
        raise BadRequest(f"an observation is a msgpack map in a binary frame: {error}") from None
    entries: dict[str, Any] = {}
    _flatten(message, (), entries)
    return entries


def _describe_array(array: np.ndarray) -> dict[bytes, Any]:
    return {
        _ARRAY: True,
        b"data": array.tobytes(),
        b"dtype": array.dtype.str,
        b"shape": array.shape,
    }


def _flatten(message: dict[Any, Any], path: tuple[str, ...], entries: dict[str, Any]) -> None:
    if len(path) >= _MAX_DEPTH or len(entries) + len(message) > _MAX_ENTRIES:
        raise BadRequest(f"an observation may have {_MAX_ENTRIES} entries, {_MAX_DEPTH} maps deep")
    for key, value in message.items():
        if not isinstance(key, str) or len(key) > _MAX_KEY:
            raise BadRequest(f"the key {key!r:.80} is not a string of up to {_MAX_KEY} characters")
        name = "/".join((*path, key))
        if not isinstance(value, dict):
            entries[name] = value
        elif _ARRAY in value:
            entries[name] = _array(name, value)
        elif _SCALAR in value:
            entries[name] = value.get(b"data")
        else:
            _flatten(value, (*path, key), entries)


def _array(name: str, described: dict[bytes, Any]) -> Any:
    try:
        if not _DTYPE.fullmatch(described[b"dtype"]):
            raise TypeError("it holds neither numbers nor text")
        flat = np.frombuffer(described[b"data"], described[b"dtype"])
        # numpy would raise only once the text is read.
        if flat.dtype.kind == "U" and (flat.view(f"{flat.dtype.str[0]}u4") > sys.maxunicode).any():
            raise ValueError("its text is not Unicode")
        array = flat.reshape(described[b"shape"])
        return array if array.ndim else array.item()
    except (KeyError, TypeError, ValueError, OverflowError, SystemError) as error:
        raise BadRequest(f"{name!r} is not a valid array: {error}") from None
