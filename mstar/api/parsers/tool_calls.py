"""Finds the tool calls in a reply as it is written."""

import re
import secrets
from collections.abc import Mapping
from typing import Any

from mstar.api.parsers.xml_arguments import XmlArguments
from mstar.processing.tool_format import MISTRAL_ID_LENGTH, CallFormat

_STRUCTURE = re.compile(r'[{}"\\]')


class CallReader:
    """Splits text into content and OpenAI's deltas of tool calls, however it is cut into pieces.

    `tools` has each function's parameters by its name. The grammar has seen to it that a call is
    well formed, and that only calls follow a call.
    """

    def __init__(self, calls: CallFormat, tools: Mapping[str, dict[str, Any] | None]) -> None:
        self._format, self._tools = calls, tools
        self._may_begin, self._anywhere = True, bool(calls.tags)
        # Text that may yet turn out to begin a call, or to be the white space before one.
        self._held = ""
        self._count = 0
        self._openings = self._next_openings()
        self._arguments: _JsonArguments | XmlArguments | None = None

    @property
    def has_whole_calls(self) -> bool:
        return self._count > 0 and not self._arguments

    def push(self, text: str, last: bool) -> tuple[str, list[dict[str, Any]]]:
        text, self._held = self._held + text, ""
        content = ""
        deltas: list[dict[str, Any]] = []
        while text:
            if self._arguments:
                written, rest = self._arguments.push(text)
                if written and not deltas:
                    deltas.append({"index": self._count - 1, "function": {"arguments": ""}})
                if written:
                    deltas[-1]["function"]["arguments"] += written
                text, self._arguments = rest or "", self._arguments if rest is None else None
                continue
            start, opening = self._find_opening(text)
            if not opening:
                cut = len(text) if last else len(text[:start].rstrip()) if self._anywhere else start
                content += "" if self._count else text[:cut]
                self._held = text[cut:]
                self._may_begin &= self._anywhere or not cut
                break
            content += "" if self._count else text[:start].rstrip()
            deltas.append(self._begin(self._openings[opening]))
            text = text[start + len(opening) :]
        return content, deltas

    def _next_openings(self) -> dict[str, str]:
        calls, starts = self._format, self._format.openings(is_first=not self._count)
        return {
            s + head: name for name in self._tools for head in calls.heads(name) for s in starts
        }

    def _begin(self, name: str) -> dict[str, Any]:
        is_xml, digits = self._format.style == "qwen_xml", secrets.token_hex(12)
        self._arguments = XmlArguments(self._tools[name] or {}) if is_xml else _JsonArguments()
        self._count += 1
        self._openings = self._next_openings()
        return {
            "index": self._count - 1,
            "id": digits[:MISTRAL_ID_LENGTH] if self._format.is_mistral else f"call_{digits}",
            "type": "function",
            "function": {"name": name, "arguments": ""},
        }

    def _find_opening(self, text: str) -> tuple[int, str]:
        """Where a call begins, and with what. With "", where one might if the text went on."""
        first = next(iter(self._openings))[0]
        start = text.find(first) if self._may_begin else -1
        while start == 0 or (start > 0 and self._anywhere):
            for opening in self._openings:
                if text.startswith(opening, start):
                    return start, opening
            if any(o.startswith(text[start : start + len(o) + 1]) for o in self._openings):
                return start, ""
            start = text.find(first, start + 1)
        return len(text), ""


class _JsonArguments:
    """Passes on one JSON object."""

    def __init__(self) -> None:
        # The open braces, and where in a string the text has got to.
        self._depth, self._in_string, self._escaped = 0, False, False

    def push(self, text: str) -> tuple[str, str | None]:
        """More of the object, and the text after it if it has ended."""
        if not self._depth:
            # Mistral's id for the call may come first.
            text = "".join(text.partition("{")[1:])
        escaped_at = 0 if self._escaped else -1
        for found in _STRUCTURE.finditer(text):
            if found.start() == escaped_at:
                continue
            if found[0] == "\\":
                escaped_at = found.end()
            elif found[0] == '"':
                self._in_string = not self._in_string
            elif not self._in_string:
                self._depth += 1 if found[0] == "{" else -1
                if not self._depth:
                    return text[: found.end()], text[found.end() :]
        self._escaped = escaped_at == len(text)
        return text, None
