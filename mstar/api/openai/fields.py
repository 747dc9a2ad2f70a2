"""A request's fields, whether they come as JSON or in a form."""

import functools
from collections.abc import Mapping
from typing import Any

from msgspec import Struct, inspect, structs

from mstar.config.documents import Unreadable, read_json
from mstar.config.strict import describe_unknown
from mstar.errors import BadRequest


def given_fields(data: Any) -> dict[str, Any]:
    """A null is the same as an absent field."""
    if not isinstance(data, dict):
        raise BadRequest("the body must be a JSON object")
    return {name: value for name, value in data.items() if value is not None}


def split_fields(
    fields: Mapping[str, Any], route: type[Struct], options: type[Struct]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The route's own, and the model's options. A name that both have is the route's."""
    known = route.__struct_fields__ + options.__struct_fields__
    for name in fields:
        if name not in known:
            raise BadRequest(describe_unknown("field", name, known))
    own = {name: fields[name] for name in route.__struct_fields__ if name in fields}
    return own, {name: value for name, value in fields.items() if name not in own}


@functools.cache
def field_types(shape: type[Struct]) -> dict[str, tuple[inspect.Type, ...]]:
    """The types that each field may have."""
    types = {field.name: inspect.type_info(field.type) for field in structs.fields(shape)}
    return {n: t.types if isinstance(t, inspect.UnionType) else (t,) for n, t in types.items()}


def form_value(text: str, types: tuple[inspect.Type, ...] = ()) -> Any:
    """A form has only text: numbers, booleans and lists are written in it as JSON."""
    try:
        parsed = read_json(text)
    except Unreadable:
        return text
    if isinstance(parsed, list) and any(isinstance(t, inspect.ListType) for t in types):
        return parsed
    return text if any(isinstance(t, inspect.StrType) for t in types) else parsed
