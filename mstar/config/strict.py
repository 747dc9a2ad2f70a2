"""Conversion of untrusted mappings to typed structs, with help for misspelt keys."""

import difflib
import functools
import re
from collections.abc import Callable, Collection, Iterable
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from mstar.errors import ConfigError

T = TypeVar("T")

_WORD = re.compile(r"[^\s_-]+")
# Two swapped letters leave a word of four this similar.
_SAME_WORD, _SAME_NAME = 0.75, 0.85

_type_info: Callable[[Any], inspect.Type] = functools.cache(inspect.type_info)


def describe_unknown(kind: str, name: object, known: Iterable[str]) -> str:
    """A sentence that rejects `name`, and offers the one of `known` that it may stand for."""
    choices, given = sorted(known), str(name)[:80].lower()
    shown = repr(name)[:80]
    if likely := [choice for choice in choices if _may_stand_for(given, choice.lower())]:
        nearest = max(likely, key=lambda choice: _similarity(given, choice.lower()))
        return f"unknown {kind} {shown}; did you mean {nearest!r}?"
    return f"unknown {kind} {shown}; the choices are: {', '.join(choices) or 'none'}"


def _may_stand_for(given: str, choice: str) -> bool:
    """A slip of the keys, or words left out. With a different word, it means something else."""
    words, others = _WORD.findall(given), _WORD.findall(choice)
    if not (words and others):
        return False
    return _similarity("".join(words), "".join(others)) >= _SAME_NAME or all(
        any(_similarity(word, other) >= _SAME_WORD for other in others) for word in words
    )


def _similarity(one: str, other: str) -> float:
    return difflib.SequenceMatcher(None, one, other).ratio()


def check_known(kind: str, name: Any, known: Collection[str], at: str = "") -> None:
    if name not in known:
        raise ConfigError(describe_unknown(kind, name, known), at, name)


def convert(
    data: Any,
    target: type[T],
    error: type[Exception],
    where: str = "",
    *,
    from_text: bool = False,
    words: bool = False,
) -> T:
    """Return `data` as a `target`, or raise `error` naming the first fault and its place.

    With `from_text`, numbers and booleans may be strings, as they are in a form.
    With `words`, a word that a key does not take also gets the choices.
    """
    try:
        _check_keys(data, _type_info(target), where, words)
        return _convert(data, target, where, from_text)
    except ConfigError as fault:
        raise error(str(fault)) from None


def convert_settings(data: Any, target: type[T], where: str = "") -> T:
    """`convert` for a config, where numbers may be quoted and blocks left empty.

    A word that a key does not take also gets the choices.
    """
    data = _as_meant(data, _type_info(target))
    _check_keys(data, _type_info(target), where, words=True)
    return _convert(data, target, where, from_text=True)


def _convert(data: Any, target: type[T], where: str, from_text: bool) -> T:
    try:
        return msgspec.convert(data, target, strict=not from_text)
    except msgspec.ValidationError as invalid:
        # msgspec gives the path only in its message.
        described = str(invalid).replace(" - at `key` in `$", " as a key - at `$")
        fault, _, path = described.partition(" - at `$")
        if fault.endswith("got `null`") and from_text:
            fault += "; give it a value, or remove it"
        raise ConfigError(fault[:500], where + path.rstrip("`")) from None


def _as_meant(data: Any, expected: inspect.Type) -> Any:
    """YAML reads a block whose entries are all commented out as null."""
    if isinstance(expected, inspect.ListType):
        if isinstance(data, list):
            return [_as_meant(item, expected.item_type) for item in data]
        return [] if data is None else data
    if data is None and isinstance(expected, inspect.StructType | inspect.DictType):
        return {}
    if isinstance(data, dict) and isinstance(expected, inspect.DictType):
        return {key: _as_meant(value, expected.value_type) for key, value in data.items()}
    if isinstance(data, dict) and isinstance(expected, inspect.StructType):
        types = {field.encode_name: field.type for field in expected.fields}
        return {key: _as_meant(v, types.get(key, inspect.AnyType())) for key, v in data.items()}
    # Beside words to choose from, msgspec would not read a quoted number as one.
    if isinstance(expected, inspect.UnionType) and isinstance(data, str) and data.isdecimal():
        has_words = any(isinstance(member, inspect.LiteralType) for member in expected.types)
        return int(data) if has_words and len(data) < 10 else data
    return data


def _check_keys(data: Any, expected: inspect.Type, path: str, words: bool = False) -> None:
    children: list[tuple[Any, inspect.Type, str]] = []
    if isinstance(expected, inspect.StructType) and isinstance(data, dict):
        if expected.tag_field and data.get(expected.tag_field) != expected.tag:
            return
        fields = {field.encode_name: field.type for field in expected.fields}
        for key, value in data.items():
            if key not in fields and (key is None or key != expected.tag_field):
                check_known("key", key, fields, path)
            elif key in fields and (words or isinstance(value, dict | list)):
                children.append((value, fields[key], f"{path}.{key}"))
    elif words and isinstance(expected, inspect.LiteralType):
        if isinstance(data, str) and data not in map(str, expected.values):
            choices = ", ".join(map(str, expected.values))
            raise ConfigError(f"unknown value {data[:80]!r}; the choices are: {choices}", path)
    elif isinstance(expected, inspect.DictType) and isinstance(data, dict):
        if isinstance(value_type := expected.value_type, inspect.StructType):
            children = [(value, value_type, f"{path}.{key}") for key, value in data.items()]
    elif isinstance(expected, inspect.UnionType):
        children = [(data, member, path) for member in expected.types]
    elif (
        isinstance(expected, inspect.ListType)
        and isinstance(data, list)
        and data
        and isinstance(data[0], dict)
        and len(data) <= (expected.max_length or len(data))
    ):
        item_type = expected.item_type
        children = [(item, item_type, f"{path}[{index}]") for index, item in enumerate(data)]
    for child in children:
        _check_keys(*child, words)
