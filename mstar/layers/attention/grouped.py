"""Attention over a cache whose layers have different windows, and so different pages."""

from torch import Tensor

from mstar.kv_cache.pool import Span
from mstar.layers.attention.base import EAGER, GraphMode, PagedAttention
from mstar.layers.attention.metadata import AttentionMetadata
from mstar.layers.storage import KVStorage


class GroupedAttention(PagedAttention):
    """Passes each layer to the back end of its group."""

    def __init__(self, storage: KVStorage, heads: int, backends: list[PagedAttention]) -> None:
        super().__init__(storage, heads)
        self._backends, self.capturable = backends, backends[0].capturable
        pairs = zip(storage.cache.groups, backends, strict=True)
        self._of_layer = {layer: backend for group, backend in pairs for layer in group.layers}

    def read(self, layer: int, q: Tensor) -> Tensor:
        return self._of_layer[layer].read(layer, q)

    def plan(
        self, spans: list[Span], query_lengths: list[int], causal: bool, replay: GraphMode = EAGER
    ) -> None:
        for backend in self._backends:
            backend.plan(spans, query_lengths, causal, replay)
        first = self._backends[0]
        self.positions, self._write_slots = first.positions, first._write_slots

    def _plan(self, metadata: AttentionMetadata, causal: bool, replay: GraphMode) -> None:
        raise NotImplementedError("each group has metadata of its own")

    def _slots_in(self, layer: int) -> Tensor:
        return self._of_layer[layer]._write_slots
