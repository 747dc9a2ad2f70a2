"""Hints are fields that a model may be unable to follow. Such a request is served without them."""

from contextvars import ContextVar
from typing import Any

from mstar.api.fields import Json
from mstar.engine import Engine

# A frontend that can tell its client which hints were ignored sets this to an empty set.
IGNORED_HINTS: ContextVar[set[str]] = ContextVar("ignored_hints")


def ignore_hints(engine: Engine, hints: dict[str, Any]) -> None:
    """Reports those that have a value. Each name is also a metric's label."""
    for name in (name for name, value in hints.items() if value):
        IGNORED_HINTS.get(set()).add(name)
        if metrics := engine.metrics:
            metrics._count_ignored_hint(name)


def offer_hint(engine: Engine, name: str, options: Json, option: str, value: str) -> None:
    """Sets `option` from the field `name`, if the model can follow it."""
    if value and engine.model.follows_hint(option, value):
        options[option] = value
    else:
        ignore_hints(engine, {name: value})
