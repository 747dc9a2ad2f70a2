"""A chat reply's deltas to output items, and to the events that announce them."""

import secrets
from collections.abc import Iterator
from dataclasses import dataclass, field

from mstar.api.fields import Json

# Per type of item, the prefix of its id and the name of its text's events.
_KINDS = {
    "reasoning": ("rs", "response.reasoning_text"),
    "message": ("msg", "response.output_text"),
    "function_call": ("fc", "response.function_call_arguments"),
}


@dataclass
class _OpenItem:
    kind: str
    index: int
    # The `call_id` and `name` of a call.
    call: Json
    pieces: list[str] = field(default_factory=list)
    logprobs: list[Json] = field(default_factory=list)

    def __post_init__(self) -> None:
        prefix, self._event = _KINDS[self.kind]
        self._id = f"{prefix}_{secrets.token_hex(16)}"
        self._place = {"item_id": self._id, "output_index": self.index}
        if not self.call:
            self._place["content_index"] = 0

    def opening(self) -> Iterator[Json]:
        item = self._item("in_progress", "", [])
        yield {"type": "response.output_item.added", "output_index": self.index, "item": item}
        if not self.call:
            yield {"type": "response.content_part.added", **self._place, "part": self._part("", [])}

    def add(self, text: str, logprobs: list[Json]) -> Json:
        self.pieces.append(text)
        self.logprobs += logprobs
        scores = {"logprobs": logprobs} if self.kind == "message" else {}
        return {"type": f"{self._event}.delta", **self._place, "delta": text, **scores}

    def closing(self, status: str) -> Iterator[Json]:
        """The last event has the whole item."""
        text, done = "".join(self.pieces), {"type": f"{self._event}.done", **self._place}
        part = self._part(text, self.logprobs)
        if self.call:
            yield done | {"name": self.call["name"], "arguments": text}
        else:
            yield done | {name: part[name] for name in ("text", "logprobs") if name in part}
            yield {"type": "response.content_part.done", **self._place, "part": part}
        item = self._item(status, text, [part])
        yield {"type": "response.output_item.done", "output_index": self.index, "item": item}

    def _part(self, text: str, logprobs: list[Json]) -> Json:
        if self.kind == "reasoning":
            return {"type": "reasoning_text", "text": text}
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}

    def _item(self, status: str, text: str, content: list[Json]) -> Json:
        common = {"id": self._id, "type": self.kind, "status": status}
        if self.call:
            return common | self.call | {"arguments": text}
        own: Json = {"summary": []} if self.kind == "reasoning" else {"role": "assistant"}
        return common | own | {"content": content}


class OutputWriter:
    """One item is open at a time. `items` has those that are done."""

    def __init__(self) -> None:
        self.items: list[Json] = []
        self._open: _OpenItem | None = None
        # Of tokens that have given no text yet, such as the start of a character.
        self._logprobs: list[Json] = []

    def write(self, choice: Json) -> Iterator[Json]:
        delta = choice["delta"]
        for entry in (choice["logprobs"] or {}).get("content", ()):
            scored = (entry, *entry["top_logprobs"])
            for token in scored:
                token["bytes"] = token["bytes"] or []
            self._logprobs.append(entry)
        for kind, key in (("reasoning", "reasoning"), ("message", "content")):
            if text := delta.get(key):
                if not self._open or self._open.kind != kind:
                    yield from self._begin(kind, {})
                yield self._add(text, is_last=kind == "message" or not delta.get("content"))
        for call in delta.get("tool_calls", ()):
            if "id" in call:
                named = {"call_id": call["id"], "name": call["function"]["name"]}
                yield from self._begin("function_call", named)
            if arguments := call["function"]["arguments"]:
                yield self._add(arguments, is_last=True)

    def finish(self, status: str) -> Iterator[Json]:
        """A completed reply has a message or a call, even if the model wrote nothing."""
        if status == "completed" and (not self._open or self._open.kind == "reasoning"):
            yield from self._begin("message", {})
        yield from self._close(status)

    def _add(self, text: str, is_last: bool) -> Json:
        assert self._open
        logprobs: list[Json] = []
        if is_last:
            logprobs, self._logprobs = self._logprobs, []
        return self._open.add(text, logprobs)

    def _begin(self, kind: str, call: Json) -> Iterator[Json]:
        yield from self._close("completed")
        self._open = _OpenItem(kind, len(self.items), call)
        yield from self._open.opening()

    def _close(self, status: str) -> Iterator[Json]:
        if self._open:
            events, self._open = list(self._open.closing(status)), None
            self.items.append(events[-1]["item"])
            yield from events
