"""Finds the tool calls in a reply as it is written."""

import re
import secrets
from collections.abc import Iterable
from typing import Any

from mstar.processing.tool_format import CallFormat

_STRUCTURE = re.compile(r'[{}"\\]')


class CallReader:
    """Splits text into content and OpenAI's deltas of tool calls, however it is cut into pieces.

    The grammar has seen to it that a call is well formed, and that only calls follow a call.
    """

    def __init__(self, calls: CallFormat, names: Iterable[str]) -> None:
        self._openings = {calls.opening + head: n for n in names for head in calls.heads(n)}
        self._may_begin, self._anywhere = True, calls.tagged
        # Text that may yet turn out to begin a call, or to be the white space before one.
        self._held = ""
        self._count = 0
        self._in_call = False
        # The open braces of the current arguments, and where in a string they have got to.
        self._depth, self._in_string, self._escaped = 0, False, False

    @property
    def has_whole_calls(self) -> bool:
        return self._count > 0 and not self._in_call

    def push(self, text: str, last: bool) -> tuple[str, list[dict[str, Any]]]:
        text, self._held = self._held + text, ""
        content = ""
        deltas: list[dict[str, Any]] = []
        while text:
            if self._in_call:
                end = self._scan_arguments(text)
                if not deltas:
                    deltas.append({"index": self._count - 1, "function": {"arguments": ""}})
                deltas[-1]["function"]["arguments"] += text[:end]
                text = text[end:]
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

    def _begin(self, name: str) -> dict[str, Any]:
        self._in_call = True
        self._count += 1
        return {
            "index": self._count - 1,
            "id": f"call_{secrets.token_hex(12)}",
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

    def _scan_arguments(self, text: str) -> int:
        """How much of the text belongs to the arguments."""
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
                    self._in_call = self._escaped = False
                    return found.end()
        self._escaped = escaped_at == len(text)
        return len(text)
