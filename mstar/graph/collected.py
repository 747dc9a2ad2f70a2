"""A whole stream, for a program that branches on it."""

from dataclasses import dataclass, field
from typing import Any

from mstar.protocol import TokenLogprobs
from mstar.transport.messages import Items


@dataclass
class Collected:
    """What `Request.collect` gives. `finish_reason` is "stop" or "length"."""

    items: list[Any] = field(default_factory=list)
    logprobs: list[TokenLogprobs] = field(default_factory=list)
    finish_reason: str = ""
    stop_token: int | None = None

    def _add(self, arrived: Items) -> None:
        self.items += arrived.items
        self.logprobs += arrived.logprobs or ()
        if arrived.end:
            self.finish_reason, self.stop_token = arrived.end.reason, arrived.end.stop_token
