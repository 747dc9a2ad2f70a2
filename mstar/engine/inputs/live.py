"""Turns a call's input into the items of its client streams, within the deployment's limits."""

import math
from collections import Counter
from typing import Any

from mstar.deployment import Deployment
from mstar.errors import BadRequest
from mstar.media.sound.live import brief_rate
from mstar.protocol import Media


class LiveInput:
    """One call's. Only a live call's bytes are counted, since any other's fit in one body."""

    def __init__(self, deployment: Deployment, live: bool) -> None:
        self.live = live
        self._model = deployment.model
        self._max_items = deployment.max_items
        self._max_mb = deployment.config.max_call_input_mb if live else math.inf
        self._bytes = 0
        self._items: Counter[str] = Counter()
        self._readers = {name: self._model.open_input(name) for name in self._max_items}

    def usual_stream(self, part: str | Media) -> str:
        return self._model.stream_for(part)

    def count(self, part: str | Media) -> None:
        modality = "text" if isinstance(part, str) else part.modality
        if modality not in (accepted := self._model.input_modalities):
            raise BadRequest(f"this model takes no {modality}, only {', '.join(accepted)}")
        self._bytes += len(part.encode(errors="replace") if isinstance(part, str) else part.data)
        if self._bytes > self._max_mb * 2**20:
            raise BadRequest(f"a call may send {self._max_mb:g} MiB in all (max_call_input_mb)")

    def decode(self, stream: str, part: str | Media) -> list[Any]:
        """For the pool to run."""
        reader = self._readers[stream]
        items = reader.read(part) if reader else self._model.prepare_input(stream, part)
        return self._within_limit(stream, items)

    def is_quick(self, stream: str, part: str | Media) -> bool:
        """Whether `decode` costs less than handing it to the pool would."""
        return self.holds_input(stream) and brief_rate(part) is not None

    def holds_input(self, stream: str) -> bool:
        return self._readers[stream] is not None

    def finish(self, stream: str) -> list[Any]:
        """What the stream's reader still holds. For the pool too."""
        reader = self._readers[stream]
        return self._within_limit(stream, reader.finish()) if reader else []

    def _within_limit(self, stream: str, items: list[Any]) -> list[Any]:
        self._items[stream] += self._model.count_input(stream, items)
        if (limit := self._max_items[stream]) is not None and self._items[stream] > limit:
            raise BadRequest(f"stream {stream!r} may carry {limit} items a call (max_items)")
        return items
