"""Builds the `Batch` of a node's step from its scheduled rows."""

import functools
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mstar.graph.model import resources_of
from mstar.graph.nodes import Node
from mstar.graph.resources import Attention, ContextCache, PagedCache, RecurrentState, StateSlots
from mstar.kv_cache.pool import PADDING_PAGE, Span
from mstar.layers.attention.base import EAGER, GraphMode, PagedAttention, RaggedAttention
from mstar.layers.attention.dense import DenseRaggedAttention
from mstar.layers.batch import Batch
from mstar.layers.recurrence import Recurrence
from mstar.layers.staging import upload
from mstar.layers.storage import KVStorage, Storage
from mstar.scheduler.output import ScheduledRequest

_PADDING = np.int32(PADDING_PAGE).tobytes()


class InputBuilder:
    def __init__(
        self,
        node: Node,
        device: torch.device,
        storages: Mapping[str, Storage],
        paged: Mapping[str, PagedAttention],
        ragged: Mapping[str, RaggedAttention],
    ) -> None:
        resources = resources_of(node)
        self.node = node.name
        self.device = device
        self._storages = storages
        self._ragged = ragged
        self._caches = [r.name for r in resources if isinstance(r, PagedCache)]
        self._contexts = {r.name for r in resources if isinstance(r, ContextCache)}
        self.slots = {r.name for r in resources if isinstance(r, StateSlots)}
        self.recurrences = {
            r.name: Recurrence(storages[r.name].tensor)
            for r in resources
            if isinstance(r, RecurrentState)
        }
        self._paged = [
            (r.name, r.cache.name, paged[r.name])
            for r in resources
            if isinstance(r, Attention) and r.cache
        ]

    @property
    def capturable(self) -> bool:
        return self.slots <= self.recurrences.keys() and self.can_capture(self._caches)

    def can_capture(self, state: Collection[str]) -> bool:
        """Whether the attention over these caches can run inside a graph."""
        return all(attention.capturable for _, cache, attention in self._paged if cache in state)

    def capturable_ragged(self) -> dict[str, RaggedAttention]:
        """For a graph. FlashInfer would have to plan on the host, which SDPA need not."""
        ragged: dict[str, RaggedAttention] = {}
        for name, attention in self._ragged.items():
            ragged[name] = DenseRaggedAttention()
            ragged[name].sequence = attention.sequence
        return ragged

    def padding_spans(self) -> list[Span]:
        """For a row of one token that touches only the padding page, its own cache first."""
        return self.padding_row([*self._caches, *self.recurrences], 1).spans

    def padding_row(self, state: Collection[str], tokens: int) -> ScheduledRequest:
        """It reads the contexts among `state`, or writes them if there is no other cache."""
        if unknown := set(state) - {*self._caches, *self.slots}:
            raise ValueError(f"node {self.node!r} has no cache or slots named {min(unknown)!r}")
        written = [name for name in state if name in self._caches and name not in self._contexts]
        written = written or [name for name in state if name in self._contexts]
        spans = []
        for name in written:
            storage = self._storages[name]
            assert isinstance(storage, KVStorage)
            pages = -(-tokens // storage.page_size) * len(storage.cache.groups)
            spans.append(Span(name, _PADDING * pages, 0, tokens, 0))
        spans += [Span(name, _PADDING, 1, 0, 0) for name in state if name not in written]
        return ScheduledRequest(-1, -1, 0, spans, None, gives_result=True)

    def build(
        self,
        rows: list[ScheduledRequest],
        inputs: Sequence[Mapping[str, Any]],
        seeds: list[int],
        causal: bool,
        replay: GraphMode = EAGER,
    ) -> Batch:
        spans = spans_by_resource(rows)
        copied = (self.slots - self.recurrences.keys()) & spans.keys()
        slots = {name: self._claim_slots(name, spans[name]) for name in copied}
        plan = functools.partial(self.plan_attention, rows, causal, replay)
        return Batch(
            device=self.device,
            steps=[row.step for row in rows],
            sequence_counts=[len(row.spans) for row in rows],
            seeds=seeds,
            _inputs=[
                {**given, "feed": row.window} if row.window else given
                for row, given in zip(rows, inputs, strict=True)
            ],
            _plan=plan,
            _paged=None if replay == EAGER else plan(),
            _ragged=self._ragged,
            _slots=slots,
            _recurrences=self.recurrences,
        )

    def plan_attention(
        self,
        rows: list[ScheduledRequest],
        causal: bool,
        replay: GraphMode,
        only: Collection[str] | None = None,
    ) -> dict[str, PagedAttention]:
        spans, planned = spans_by_resource(rows), {}
        for name, cache, attention in self._paged:
            if cache not in spans or (only is not None and cache not in only):
                continue
            if cache in self._contexts:
                attention.plan(spans[cache], self._context_queries(rows, cache), False, replay)
            else:
                attention.plan(spans[cache], [s.length for s in spans[cache]], causal, replay)
            planned[name] = attention
        for name, recurrence in self.recurrences.items():
            if len(spans.get(name, ())) == len(rows):
                recurrence.plan(spans[name], [row.spans[0].length for row in rows], replay)
            elif only is None:
                raise ValueError(f"each token call of {self.node!r} must name one {name!r}")
        return planned

    def _context_queries(self, rows: list[ScheduledRequest], context: str) -> list[int]:
        """All of a row's new tokens attend to its context."""
        return [
            sum(other.length for other in row.spans if other.resource not in self._contexts)
            for row in rows
            for span in row.spans
            if span.resource == context
        ]

    def _claim_slots(self, name: str, spans: list[Span]) -> tuple[Storage, Tensor]:
        storage = self._storages[name]
        slots = np.frombuffer(b"".join(span.pages for span in spans), np.int32)
        for slot, span in zip(slots.tolist(), spans, strict=True):
            if not span.past:
                storage.tensor[slot].zero_()
        return storage, upload([slots], self.device)[0]


def spans_by_resource(rows: list[ScheduledRequest]) -> dict[str, list[Span]]:
    spans: defaultdict[str, list[Span]] = defaultdict(list)
    for row in rows:
        for span in row.spans:
            spans[span.resource].append(span)
    return spans
