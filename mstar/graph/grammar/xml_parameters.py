"""The values of Qwen's XML tool calls, which have no type but the one that the schema gives."""

import json
from dataclasses import dataclass, field
from typing import Any

import msgspec

# The chat templates print these as Python does, and so the models may.
PYTHON_CONSTANTS = {"True": True, "False": False, "None": None}
_MAX_ALTERNATIVES = 256
_TYPES = {
    str: {"string"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"integer", "number"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}
# A string with one of these is written in quotes, so that the JSON grammar can enforce it.
_NEEDS_JSON = {"pattern", "format", "not", "if", "allOf", "$ref", "anyOf", "oneOf"}


@dataclass
class Parameter:
    """The ways to write one parameter's value."""

    constants: list[Any] = field(default_factory=list)
    # The schemas of strings that stand as they are, and of values that are written as JSON.
    texts: list[dict[str, Any]] = field(default_factory=list)
    documents: list[dict[str, Any]] = field(default_factory=list)

    @classmethod
    def of(cls, schema: Any, root: dict[str, Any]) -> "Parameter":
        parameter, waiting = cls(), [schema]
        # References may form a cycle.
        for _ in range(_MAX_ALTERNATIVES):
            if waiting and (next_one := waiting.pop()) is not False:
                waiting += parameter._add(next_one if isinstance(next_one, dict) else {}, root)
        parameter.documents += [rest for rest in waiting if isinstance(rest, dict)]
        return parameter

    @property
    def is_text(self) -> bool:
        """Whether the value is the text itself, whatever that turns out to be."""
        return not self.documents and all(isinstance(value, str) for value in self.constants)

    def read(self, text: str) -> Any:
        """Text that is no value of the parameter's types stays text."""
        if text in self.constants:
            return text
        try:
            word = text.strip()
            value = (
                PYTHON_CONSTANTS[word] if word in PYTHON_CONSTANTS else msgspec.json.decode(word)
            )
        except (ValueError, RecursionError):
            return text
        fits = any(type(value) is type(known) and value == known for known in self.constants)
        kinds = _TYPES[type(value)]
        fits |= any("type" not in s or str(s["type"]) in kinds for s in self.documents)
        return value if fits else text

    def _add(self, schema: dict[str, Any], root: dict[str, Any]) -> list[Any]:
        """Gives the schema's alternatives instead, if it has some."""
        for key in ("$ref", "anyOf", "oneOf", "allOf", "type"):
            if (parts := _alternatives(key, schema.get(key), root)) is not None:
                rest = {name: value for name, value in schema.items() if name != key}
                return [rest | part if isinstance(part, dict) else part for part in parts]
        kind = schema.get("type")
        if "const" in schema:
            self.constants.append(schema["const"])
        elif isinstance(schema.get("enum"), list):
            self.constants += schema["enum"]
        elif kind in ("boolean", "null"):
            self.constants += [True, False] if kind == "boolean" else [None]
        else:
            if kind in ("string", None) and not _NEEDS_JSON.intersection(schema):
                self.texts.append(schema)
            if kind != "string" or _NEEDS_JSON.intersection(schema):
                self.documents.append(schema)
        return []


def spellings(constant: Any) -> set[str]:
    if isinstance(constant, str):
        return {constant}
    python = {word for word, value in PYTHON_CONSTANTS.items() if value is constant}
    return {json.dumps(constant, ensure_ascii=False)} | python


def _alternatives(key: str, value: Any, root: Any) -> list[Any] | None:
    if key == "$ref" and isinstance(value, str) and value.startswith("#/"):
        for name in value.split("/")[1:]:
            root = root.get(name) if isinstance(root, dict) else None
        return None if root is None else [root]
    if key == "$ref" or not isinstance(value, list) or (key == "allOf" and len(value) != 1):
        return None
    return [{"type": kind} for kind in value] if key == "type" else value
