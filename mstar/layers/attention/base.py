"""The attention interface that modules see. Tensors are [tokens, heads, head_dim], rows packed."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mstar.distributed.parallel import Group
from mstar.kv_cache.pool import PADDING_PAGE, Span
from mstar.layers import ops
from mstar.layers.attention.metadata import PLAIN, AttentionMetadata, Variant
from mstar.layers.norm import RMSNorm
from mstar.layers.rotary import HeadNorms, Rotation
from mstar.layers.staging import upload
from mstar.layers.storage import KVStorage


class GraphMode(NamedTuple):
    """Which kind of CUDA graph a plan is for. The default is none."""

    # One graph holds the step, attention included. Each row has one query.
    whole: bool = False
    # Attention runs between pieces that were captured for this many tokens.
    padded_tokens: int = 0


EAGER = GraphMode()


class PagedAttention(ABC):
    """Attention over one cache, already planned for the current step."""

    capturable = False
    # Under sequence parallelism a module passes only this rank's tokens, from `split_tokens`.
    sequence = Group()
    # The new tokens' positions, [axes, tokens].
    positions: Tensor
    _write_slots: Tensor
    _planned: AttentionMetadata

    def __init__(self, storage: KVStorage, heads: int, variant: Variant = PLAIN) -> None:
        self._storage = storage
        self._heads = heads
        self._variant = variant
        self._device = storage.tensor.device
        self._piece_inputs: dict[int, Tensor] = {}

    @property
    def real_tokens(self) -> Tensor:
        """Per token of the step, False if it only pads a graph."""
        return self._write_slots // self._storage.page_size != PADDING_PAGE

    def __call__(
        self,
        layer: int,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        rotation: Rotation | None = None,
        head_norms: tuple[RMSNorm, RMSNorm] | None = None,
    ) -> Tensor:
        """Cache `k` and `v`, then attend. `head_norms` apply to `q` and `k` before the rotation."""
        if self.sequence.size > 1:
            tokens = self.positions.shape[1]
            q, k, v = (self.sequence.all_to_all_heads(x, tokens) for x in (q, k, v))
        if rotation is None:
            if head_norms:
                raise ValueError("head norms need a rotation")
            self.write(layer, k, v)
        else:
            q = self.rotate_and_write(layer, q, k, v, rotation, head_norms)
        return self.sequence.all_to_all_tokens(self.read(layer, q))

    def rotate_and_write(
        self,
        layer: int,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        rotation: Rotation,
        head_norms: tuple[RMSNorm, RMSNorm] | None = None,
        only: Tensor | None = None,
    ) -> Tensor:
        """Gives the rotated `q`, for `read`. With `only`, the inputs are those tokens of a step."""
        norms = None
        if head_norms:
            norms = HeadNorms(head_norms[0].weight, head_norms[1].weight, head_norms[0].eps)
        slots = self._slots_in(layer)
        slots = slots if only is None else slots.index_select(0, only)
        return ops.rotate_and_store(q, k, v, rotation, norms, *self._storage.flat[layer], slots)

    def write(self, layer: int, k: Tensor, v: Tensor) -> None:
        ops.store_kv(k, v, *self._storage.flat[layer], self._slots_in(layer))

    def _slots_in(self, layer: int) -> Tensor:
        return self._write_slots

    def look_up(self, layer: int, rows: np.ndarray, indices: np.ndarray) -> tuple[Tensor, Tensor]:
        """What `write` cached for each token `indices` of the step's `rows`. Not for a graph."""
        [slots] = upload([self._planned.slots_of(rows, indices)], self._device)
        keys, values = self._storage.flat[layer]
        return keys[slots], values[slots]

    @abstractmethod
    def read(self, layer: int, q: Tensor) -> Tensor:
        """Attend to what is cached. Returns [tokens, heads * head_dim]."""

    def plan(
        self, spans: list[Span], query_lengths: list[int], causal: bool, replay: GraphMode = EAGER
    ) -> None:
        if self._variant.window and not causal:
            raise ValueError("a sliding window needs causal attention")
        page_size, axes = self._storage.page_size, self._storage.cache.position_axes
        self._planned = AttentionMetadata(spans, query_lengths, page_size, axes, self._variant)
        self._plan(self._planned, causal, replay)

    @abstractmethod
    def _plan(self, metadata: AttentionMetadata, causal: bool, replay: GraphMode) -> None: ...

    def _upload_places(self, metadata: AttentionMetadata, padded_tokens: int) -> None:
        """With `padded_tokens`, they go to the addresses that pieces of that size read."""
        positions, slots, into = metadata.positions, metadata.write_slots, None
        if padded_tokens:
            axes, real = positions.shape
            positions = np.zeros((axes, padded_tokens), np.int32)
            slots = np.full(padded_tokens, PADDING_PAGE * metadata.page_size)
            positions[:, :real], slots[:real] = metadata.positions, metadata.write_slots
            if padded_tokens not in self._piece_inputs:
                self._piece_inputs[padded_tokens] = torch.zeros(
                    (axes + 1) * (padded_tokens + 4), dtype=torch.int32, device=self._device
                )
            into = self._piece_inputs[padded_tokens]
        self.positions, self._write_slots = upload([positions, slots], self._device, into)


class RaggedAttention(ABC):
    """Full attention within each of several packed segments, with no cache."""

    sequence = Group()

    def plan(self, lengths: list[int]) -> None:
        self._lengths, self._tokens = lengths, sum(lengths)

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Returns [tokens, heads * head_dim]."""
        q, k, v = (self.sequence.all_to_all_heads(x, self._tokens) for x in (q, k, v))
        return self.sequence.all_to_all_tokens(self._attend(q, k, v))

    @abstractmethod
    def _attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor: ...
