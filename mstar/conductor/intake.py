"""Turns a call's input into the items of its client streams, within the deployment's limits."""

import math
from collections import Counter
from typing import Any

from mstar.deployment import Deployment
from mstar.errors import BadRequest
from mstar.protocol import Media


class Intake:
    """One call's. Only a live call's bytes are counted, since any other's fit in one body."""

    def __init__(self, deployment: Deployment, live: bool) -> None:
        self._model = deployment.model
        self._max_items = deployment.max_items
        self._max_mb = deployment.config.max_call_input_mb if live else math.inf
        self._bytes = 0
        self._items: Counter[str] = Counter()

    def count(self, part: str | Media) -> None:
        self._bytes += len(part.encode(errors="replace") if isinstance(part, str) else part.data)
        if self._bytes > self._max_mb * 2**20:
            raise BadRequest(f"a call may send {self._max_mb:g} MiB in all (max_call_input_mb)")

    def decode(self, stream: str, part: str | Media) -> list[Any]:
        """For the pool to run."""
        items = self._model.prepare_input(stream, part)
        self._items[stream] += self._model.count_input(stream, items)
        if (limit := self._max_items[stream]) is not None and self._items[stream] > limit:
            raise BadRequest(f"stream {stream!r} may carry {limit} items a call (max_items)")
        return items
