"""Rewrites what schema libraries emit and llguidance cannot compile."""

import re
from collections.abc import Callable
from typing import Any

# Says whether llguidance can compile a pattern.
PatternCheck = Callable[[str], bool]

_MAPS_OF_SCHEMAS = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
_DATA = ("const", "enum", "default", "examples")
_LOWER, _UPPER = ("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")
# llguidance fails on the limits of int64 and float32, and JSON is exact only up to this.
_LARGEST = 2**53 - 1
_LOOKAROUNDS, _BOUNDARIES = ("(?=", "(?!", "(?<=", "(?<!"), (r"\b", r"\B")
# An escape, a character class, the start of a look-around, or any other character.
_REGEX_PIECE = re.compile(r"\\.|\[(?:\\.|[^\]\\])*+\]?|\(\?<?[=!]|.", re.DOTALL)


def compilable(schema: Any, lenient: bool, compiles: PatternCheck) -> Any:
    """Far limits of numbers move in, which admits nothing new. `lenient` also loosens patterns."""
    if isinstance(schema, list):
        return [compilable(item, lenient, compiles) for item in schema]
    if not isinstance(schema, dict):
        return schema
    result = {}
    for key, value in schema.items():
        if key in _MAPS_OF_SCHEMAS and isinstance(value, dict):
            result[key] = {name: compilable(s, lenient, compiles) for name, s in value.items()}
        else:
            result[key] = value if key in _DATA else compilable(value, lenient, compiles)
    _narrow_limits(result)
    if lenient:
        _loosen_patterns(result, compiles)
    return result


def _narrow_limits(schema: dict[str, Any]) -> None:
    limits = {k: schema[k] for k in _LOWER + _UPPER if isinstance(schema.get(k), int | float)}
    if all(limit < _LARGEST if k in _LOWER else limit > -_LARGEST for k, limit in limits.items()):
        schema.update({k: max(-_LARGEST, min(n, _LARGEST)) for k, n in limits.items()})


def _loosen_patterns(schema: dict[str, Any], compiles: PatternCheck) -> None:
    if isinstance(schema.get("pattern"), str):
        schema["pattern"] = _without_assertions(schema["pattern"])
        if not compiles(schema["pattern"]):
            del schema["pattern"]
    if isinstance(by_pattern := schema.get("patternProperties"), dict):
        schema["patternProperties"] = {_without_assertions(p): s for p, s in by_pattern.items()}
        if not all(map(compiles, schema["patternProperties"])):
            del schema["patternProperties"]
            schema.pop("additionalProperties", None)


def _without_assertions(pattern: str) -> str:
    """Look-arounds and word boundaries only narrow a pattern, so the rest of it still holds."""
    kept, depth = [], 0
    for piece in _REGEX_PIECE.findall(pattern):
        if depth or piece in _LOOKAROUNDS:
            depth += (piece == "(" or piece in _LOOKAROUNDS) - (piece == ")")
        elif piece not in _BOUNDARIES:
            kept.append(piece)
    return "".join(kept)
