"""Turns the parameters of one of Qwen's XML tool calls into JSON, as they are written."""

import json
import re
from typing import Any

from mstar.graph.grammar.xml_parameters import Parameter
from mstar.processing.reasoning import before_partial
from mstar.processing.tool_format import FUNCTION_END, VALUE_END

_NEXT = re.compile(rf"<parameter=([^>\n]*)>\n|{FUNCTION_END}")


class XmlArguments:
    """A string is passed on piece by piece, and any other value when it is whole."""

    def __init__(self, schema: dict[str, Any]) -> None:
        self._schema = schema
        self._held = ""
        self._separator = "{"
        self._parameter: Parameter | None = None
        # The key and the text so far of a value that is not passed on yet.
        self._key = ""
        self._value: list[str] = []

    def push(self, text: str) -> tuple[str, str | None]:
        """More of the JSON, and the text after the arguments if they have ended."""
        text, written = self._held + text, ""
        while True:
            if self._parameter is None:
                if not (found := _NEXT.search(text)):
                    break
                text = text[found.end() :]
                if found[1] is None:
                    return written + ("{}" if self._separator == "{" else "}"), text
                written += self._begin(found[1])
                continue
            value, ended, rest = text.partition(VALUE_END)
            value = value if ended else before_partial(value, VALUE_END)
            written += self._continue(self._parameter, value, bool(ended))
            if not ended:
                text = text[len(value) :]
                break
            text, self._parameter = rest, None
        self._held = text
        return written, None

    def _begin(self, name: str) -> str:
        properties = self._schema.get("properties")
        others = self._schema.get("additionalProperties") or {}
        schema = properties.get(name, others) if isinstance(properties, dict) else others
        self._parameter, self._value = Parameter.of(schema, self._schema), []
        self._key, self._separator = f"{self._separator}{_dumps(name)}: ", ", "
        return f'{self._key}"' if self._parameter.is_text else ""

    def _continue(self, parameter: Parameter, text: str, ended: bool) -> str:
        if parameter.is_text:
            return _dumps(text)[1:-1] + '"' * ended
        self._value.append(text)
        return self._key + _dumps(parameter.read("".join(self._value))) if ended else ""


def _dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
