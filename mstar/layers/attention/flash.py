"""Attention on FlashInfer."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import flashinfer
import numpy as np
import torch
from torch import Tensor

from mstar.layers.attention.base import PagedAttention, RaggedAttention
from mstar.layers.attention.layout import Layout, boundaries
from mstar.layers.staging import upload
from mstar.layers.storage import KVStorage

_WORKSPACE_BYTES = 512 << 20


@functools.cache
def _workspace(device: torch.device) -> Tensor:
    """Scratch for one kernel at a time, so all wrappers on the device share it."""
    return torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device=device)


def _pinned(array: np.ndarray) -> Tensor:
    return torch.from_numpy(array.astype(np.int32)).pin_memory()


class _Planned:
    """A wrapper whose plan may be replaced while the step before is still queued."""

    def __init__(self, wrapper: Any) -> None:
        self.wrapper = wrapper
        self._uploaded = torch.cuda.Event()

    @contextlib.contextmanager
    def replanning(self) -> Iterator[Any]:
        # FlashInfer stages every plan in one pinned buffer, which the last copy must have left.
        self._uploaded.synchronize()
        yield self.wrapper
        self._uploaded.record()


@dataclass
class _Bucket:
    planned: _Planned
    page_edges: np.ndarray | None = None


class FlashPagedAttention(PagedAttention):
    capturable = True

    def __init__(
        self, storage: KVStorage, heads: int, backend: str, max_rows: int, max_length: int
    ) -> None:
        super().__init__(storage, heads)
        cache, dtype = storage.cache, storage.tensor.dtype
        self._shape = (heads, cache.kv_heads, cache.head_dim, storage.page_size)
        self._dtypes = {"q_data_type": dtype, "kv_data_type": dtype}
        self._general = self._current = _Planned(
            flashinfer.BatchPrefillWithPagedKVCacheWrapper(
                _workspace(self._device), backend=backend
            )
        )
        self._buckets: dict[int, _Bucket] = {}
        words_per_row = -(-max_length // storage.page_size) + cache.position_axes + 3
        self._graph_inputs = torch.zeros(
            (max_rows + 8) * words_per_row, dtype=torch.int32, device=self._device
        )

    def read(self, layer: int, q: Tensor) -> Tensor:
        out = q.new_empty(q.shape)
        self._current.wrapper.run(q, self._storage.paged[layer], out=out)
        return out.view(q.shape[0], -1)

    def _plan(self, layout: Layout, causal: bool, captured: bool) -> None:
        last_page_lengths = (layout.kv_lengths - 1) % layout.page_size + 1
        self.positions, self._write_slots, edges, last_lengths, pages = upload(
            [
                layout.positions,
                layout.write_slots,
                layout.page_edges,
                last_page_lengths,
                layout.pages,
            ],
            self._device,
            self._graph_inputs if captured else None,
        )
        if captured:
            bucket = self._bucket(edges, last_lengths, pages)
            self._current = bucket.planned
            # The split of work depends on page counts alone; the rest is read from the buffers.
            if bucket.page_edges is not None and np.array_equal(
                bucket.page_edges, layout.page_edges
            ):
                return
            bucket.page_edges = layout.page_edges
            query_edges, extra = [], {}
        elif layout.query_lengths.any():
            self._current = self._general
            query_edges, extra = [_pinned(boundaries(layout.query_lengths))], {"causal": causal}
        else:
            return
        with self._current.replanning() as wrapper:
            wrapper.plan(
                *query_edges,
                _pinned(layout.page_edges),
                pages,
                _pinned(last_page_lengths),
                *self._shape,
                **self._dtypes,
                **extra,
            )

    def _bucket(self, edges: Tensor, last_lengths: Tensor, pages: Tensor) -> _Bucket:
        size = len(last_lengths)
        if size not in self._buckets:
            wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
                _workspace(self._device),
                use_cuda_graph=True,
                use_tensor_cores=True,
                paged_kv_indptr_buffer=edges,
                paged_kv_indices_buffer=self._graph_inputs[pages.storage_offset() :],
                paged_kv_last_page_len_buffer=last_lengths,
                backend="fa2",
            )
            self._buckets[size] = _Bucket(_Planned(wrapper))
        return self._buckets[size]


class FlashRaggedAttention(RaggedAttention):
    def __init__(
        self, heads: int, head_dim: int, backend: str, device: torch.device, dtype: torch.dtype
    ) -> None:
        self._heads, self._head_dim, self._dtype = heads, head_dim, dtype
        self._planned = _Planned(
            flashinfer.BatchPrefillWithRaggedKVCacheWrapper(_workspace(device), backend=backend)
        )

    def plan(self, lengths: list[int]) -> None:
        edges = _pinned(boundaries(np.array(lengths)))
        with self._planned.replanning() as wrapper:
            wrapper.plan(
                edges, edges, self._heads, self._heads, self._head_dim, q_data_type=self._dtype
            )

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        out = q.new_empty(q.shape)
        self._planned.wrapper.run(q, k, v, out=out)
        return out.view(q.shape[0], -1)
