"""Builds the `Batch` of a node's step from the plan's rows."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from mstar.cache.pages import PADDING_PAGE, Span
from mstar.graph.model import resources_of
from mstar.graph.nodes import Node
from mstar.graph.resources import Attention, ContextCache, PagedCache, StateSlots
from mstar.layers.attention.base import EAGER, PagedAttention, RaggedAttention, Replay
from mstar.layers.batch import Batch
from mstar.layers.storage import Storage
from mstar.worker.plan import Row

_PADDING = np.int32(PADDING_PAGE).tobytes()


class Assembler:
    def __init__(
        self,
        node: Node,
        device: torch.device,
        storages: Mapping[str, Storage],
        paged: Mapping[str, PagedAttention],
        ragged: Mapping[str, RaggedAttention],
    ) -> None:
        resources = resources_of(node)
        self.device = device
        self._storages = storages
        self._ragged = ragged
        self._caches = [r.name for r in resources if isinstance(r, PagedCache)]
        self._contexts = {r.name for r in resources if isinstance(r, ContextCache)}
        self._slots = {r.name for r in resources if isinstance(r, StateSlots)}
        self._paged = [
            (r.name, r.cache.name, paged[r.name])
            for r in resources
            if isinstance(r, Attention) and r.cache
        ]

    @property
    def capturable(self) -> bool:
        return not self._slots and all(attention.capturable for _, _, attention in self._paged)

    def padding_spans(self) -> list[Span]:
        """For a row of one token that touches only the padding page, its own cache first."""
        spans = [
            Span(name, _PADDING, 1, 0, 0)
            if name in self._contexts
            else Span(name, _PADDING, 0, 1, 0)
            for name in self._caches
        ]
        return sorted(spans, key=lambda span: span.past)

    def build(
        self,
        rows: list[Row],
        inputs: Sequence[Mapping[str, Any]],
        seeds: list[int],
        causal: bool,
        replay: Replay = EAGER,
    ) -> Batch:
        spans = _by_resource(rows)
        slots = {name: self._claim_slots(name, spans[name]) for name in self._slots & spans.keys()}
        return Batch(
            device=self.device,
            steps=[row.step for row in rows],
            sequence_counts=[len(row.spans) for row in rows],
            _inputs=[
                {**given, "feed": row.window} if row.window else given
                for row, given in zip(rows, inputs, strict=True)
            ],
            _seeds=seeds,
            _paged=self.plan_attention(rows, causal, replay),
            _ragged=self._ragged,
            _slots=slots,
        )

    def plan_attention(
        self, rows: list[Row], causal: bool, replay: Replay
    ) -> dict[str, PagedAttention]:
        spans, planned = _by_resource(rows), {}
        for name, cache, attention in self._paged:
            if cache not in spans:
                continue
            if cache in self._contexts:
                attention.plan(spans[cache], self._context_queries(rows, cache), False, replay)
            else:
                attention.plan(spans[cache], [s.length for s in spans[cache]], causal, replay)
            planned[name] = attention
        return planned

    def _context_queries(self, rows: list[Row], context: str) -> list[int]:
        """All of a row's new tokens attend to its context."""
        return [
            sum(other.length for other in row.spans if other.resource not in self._contexts)
            for row in rows
            for span in row.spans
            if span.resource == context
        ]

    def _claim_slots(self, name: str, spans: list[Span]) -> tuple[Storage, list[int]]:
        storage = self._storages[name]
        slots = np.frombuffer(b"".join(span.pages for span in spans), np.int32).tolist()
        for slot, span in zip(slots, spans, strict=True):
            if not span.past:
                storage.tensor[slot].zero_()
        return storage, slots


def _by_resource(rows: list[Row]) -> dict[str, list[Span]]:
    spans: defaultdict[str, list[Span]] = defaultdict(list)
    for row in rows:
        for span in row.spans:
            spans[span.resource].append(span)
    return spans
