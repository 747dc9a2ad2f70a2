"""A request's fields, whether they come as JSON or in a form."""

import functools
from collections.abc import Mapping
from typing import Any

from msgspec import Struct, inspect, structs

from mstar.config.documents import Unreadable, read_json, read_msgpack
from mstar.errors import BadRequest

Json = dict[str, Any]

_MAX_ENTRIES = 1024


def parse_json(data: bytes | str, what: str) -> Any:
    try:
        return read_json(data)
    except Unreadable as error:
        raise BadRequest(f"{what} is not valid JSON: {error}") from None


def parse_message(frame: Any, msgpack: bool = False) -> Json:
    """The fields of a WebSocket's frame."""
    try:
        return given_fields((read_msgpack if msgpack else read_json)(frame, Json))
    except Unreadable as error:
        kind = "a msgpack map" if msgpack else "a JSON object"
        raise BadRequest(f"the message is not {kind}: {error}") from None


def given_fields(data: Any, what: str = "the body") -> Json:
    """A null is the same as an absent field."""
    if not isinstance(data, dict):
        raise BadRequest(f"{what} must be a JSON object")
    return {name: value for name, value in data.items() if value is not None}


def nested_fields(data: Any, what: str) -> Json:
    """Of a field that holds an object, or its JSON text."""
    return given_fields(parse_json(data, what) if isinstance(data, str) else data, what)


def comma_list(value: str | list[str]) -> list[str]:
    entries = value.split(",", _MAX_ENTRIES) if isinstance(value, str) else value
    if len(entries) > _MAX_ENTRIES:
        raise BadRequest(f"a list of names may have {_MAX_ENTRIES} entries")
    return [entry.strip() for entry in entries if entry.strip()]


def form_fields(form: Mapping[str, str], options: type[Struct], route: type[Struct]) -> Json:
    """As they would be in a JSON body. Repeated fields, named with "[]", come joined by commas."""
    fields: Json = {}
    types = _field_types(options) | _field_types(route)
    for given, text in form.items():
        name, _, key = given.removesuffix("]").partition("[")
        if key and inspect.DictType in types.get(name, ()):
            if not isinstance(entries := fields.setdefault(name, {}), dict):
                raise BadRequest(f"field {name!r} is given twice")
            entries[key] = _form_value(text, set())
            continue
        name = name if types.get(name) == {inspect.ListType} and not key else given
        if name in fields:
            raise BadRequest(f"field {name!r} is given twice")
        if name in _lists_of_text(route) and given != name:
            # A word such as "2024" or "true" stays text.
            fields[name] = comma_list(text)
        elif text:
            fields[name] = _form_value(text, types.get(name, set()))
    return fields


@functools.cache
def _field_types(shape: type[Struct]) -> dict[str, set[type]]:
    """The kinds of value that each field may have, besides null."""
    types = {field.name: inspect.type_info(field.type) for field in structs.fields(shape)}
    members = {n: t.types if isinstance(t, inspect.UnionType) else (t,) for n, t in types.items()}
    return {name: set(map(type, found)) - {inspect.NoneType} for name, found in members.items()}


@functools.cache
def _lists_of_text(shape: type[Struct]) -> set[str]:
    types = {field.name: inspect.type_info(field.type) for field in structs.fields(shape)}
    lists = {name: t.item_type for name, t in types.items() if isinstance(t, inspect.ListType)}
    return {name for name, item in lists.items() if isinstance(item, inspect.StrType)}


def _form_value(text: str, types: set[type]) -> Any:
    """A form has only text: numbers, booleans and lists are written in it as JSON."""
    try:
        parsed = read_json(text)
    except Unreadable:
        parsed = text
    if isinstance(parsed, list) and inspect.ListType in types:
        return parsed
    if types == {inspect.ListType} and parsed is not None:
        return [_form_value(entry, set()) for entry in comma_list(text)]
    return text if inspect.StrType in types else parsed
