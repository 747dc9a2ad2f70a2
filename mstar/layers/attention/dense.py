"""Attention on PyTorch's SDPA. Runs on any device, dtype and head size."""

import contextlib
import functools
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from mstar.layers.attention.base import GraphMode, PagedAttention, RaggedAttention
from mstar.layers.attention.metadata import AttentionMetadata, boundaries
from mstar.layers.piecewise import is_capturing, run_split_op
from mstar.layers.staging import upload

# cuDNN stops to build a plan for each new shape, so it gets only the shapes that recur: those of
# graphs, and long segments of round lengths.
_CUDNN_LEAST, _CUDNN_MULTIPLE = 2048, 64
_WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class _Group(NamedTuple):
    """Rows with equally many queries, which attend in one call."""

    # [rows * queries]: their places among the step's tokens.
    queries: Tensor
    # [rows, keys]
    slots: Tensor
    # [rows, 1, queries, keys], or None when every query sees every key.
    visible: Tensor | None


class DensePagedAttention(PagedAttention):
    """All decoding rows form one group, padded to the longest. Each prefill is a group alone."""

    def _plan(self, metadata: AttentionMetadata, causal: bool, replay: GraphMode) -> None:
        self._upload_places(metadata, replay.padded_tokens)
        lengths = metadata.query_lengths
        groups = [np.flatnonzero(lengths == 1), *np.flatnonzero(lengths > 1)[:, None]]
        self._groups = [self._group(metadata, rows, causal) for rows in groups if len(rows)]

    def _group(self, metadata: AttentionMetadata, rows: np.ndarray, causal: bool) -> _Group:
        count, kv_lengths = metadata.query_lengths[rows[0]], metadata.kv_lengths[rows, None]
        # Padding repeats a row's last key: unwritten memory may hold NaN, which no mask hides.
        indices = np.minimum(np.arange(kv_lengths.max()), kv_lengths - 1)
        keys_seen = kv_lengths - (np.arange(count)[::-1] if causal else 0)
        queries, slots, limits = upload(
            [
                (boundaries(metadata.query_lengths)[rows, None] + np.arange(count)).reshape(-1),
                metadata.slots_of(rows[:, None], indices),
                keys_seen,
            ],
            self._device,
        )
        window = self._variant.window or indices.shape[1]
        if keys_seen.min() == indices.shape[1] <= window:
            return _Group(queries, slots, None)
        keys, limits = torch.arange(indices.shape[1], device=self._device), limits[:, None, :, None]
        if indices.shape[1] <= window:
            return _Group(queries, slots, keys < limits)
        return _Group(queries, slots, (keys < limits) & (keys >= limits - window))

    def read(self, layer: int, q: Tensor) -> Tensor:
        if is_capturing():
            out = run_split_op(lambda q, out: out.copy_(self.read(layer, q).view_as(out)), q)
            return out.flatten(1)
        if len(self._groups) == 1:
            return self._attend(layer, q, self._groups[0])
        out = q.new_empty(q.shape[0], q.shape[1] * q.shape[2])
        for group in self._groups:
            out[group.queries] = self._attend(layer, q.index_select(0, group.queries), group)
        return out

    def _attend(self, layer: int, q: Tensor, group: _Group) -> Tensor:
        rows, tokens = group.slots.shape[0], q.shape[0]
        k, v = (
            cached.index_select(0, group.slots.view(-1)).unflatten(0, (rows, -1)).transpose(1, 2)
            for cached in self._storage.flat[layer]
        )
        if tokens == rows:
            # The query heads that share a key head stand in for a sequence of queries.
            q = q.unflatten(1, (k.shape[1], -1))
            with _choose_kernel(q.device, recurs=False):
                return self._sdpa(q, k, v, group.visible).reshape(tokens, -1)
        out = self._sdpa(q.transpose(0, 1)[None], k, v, group.visible)
        return out[0].transpose(0, 1).reshape(tokens, -1)

    def _sdpa(self, q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None) -> Tensor:
        scale, cap, shared = self._variant.scale, self._variant.softcap, q.shape[1] // k.shape[1]
        if not cap:
            return F.scaled_dot_product_attention(
                q, k, v, visible, scale=scale, enable_gqa=shared > 1
            )
        # PyTorch's kernels cannot change the scores.
        scores = (q.reshape(*k.shape[:2], -1, q.shape[3]) @ k.mT).view(*q.shape[:3], -1).float()
        scores = scores.mul_((scale or q.shape[3] ** -0.5) / cap).tanh_().mul_(cap)
        if visible is not None:
            scores.masked_fill_(~visible, -torch.inf)
        weights = scores.softmax(3).to(v.dtype).view(*k.shape[:2], -1, k.shape[2])
        return (weights @ v).view(q.shape)


class DenseRaggedAttention(RaggedAttention):
    def _attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        # A long segment fills a GPU by itself, and then one plan serves batches of any size.
        if len(self._lengths) == 1 or min(self._lengths) == max(self._lengths) < _CUDNN_LEAST:
            return _attend_evenly(q, k, v, len(self._lengths))
        segments = zip(*(x.split_with_sizes(self._lengths) for x in (q, k, v)), strict=True)
        return torch.cat([_attend_evenly(q, k, v, 1) for q, k, v in segments])


def _attend_evenly(q: Tensor, k: Tensor, v: Tensor, segments: int) -> Tensor:
    tokens = q.shape[0]
    q, k, v = (x.unflatten(0, (segments, -1)).transpose(1, 2) for x in (q, k, v))
    length = tokens // segments
    with _choose_kernel(q.device, length >= _CUDNN_LEAST and not length % _CUDNN_MULTIPLE):
        return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).reshape(tokens, -1)


def _choose_kernel(device: torch.device, recurs: bool) -> contextlib.AbstractContextManager[None]:
    """Left to itself, a recent PyTorch asks cuDNN first on Hopper, whatever the shape."""
    if not _cudnn_is_faster(device) or (is_capturing() and not recurs):
        return contextlib.nullcontext()
    if recurs:
        return sdpa_kernel([SDPBackend.CUDNN_ATTENTION, *_WITHOUT_CUDNN], set_priority=True)
    return sdpa_kernel(_WITHOUT_CUDNN)


@functools.cache
def _cudnn_is_faster(device: torch.device) -> bool:
    """FlashAttention-2, which SDPA may pick instead, makes no use of what Hopper added."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 9
