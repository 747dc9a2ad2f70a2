"""Attention on FlashInfer, with a kernel of our own for the graphs that decode."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import flashinfer
import numpy as np
import torch
from torch import Tensor

from mstar.layers.attention.base import GraphMode, RaggedAttention
from mstar.layers.attention.metadata import AttentionMetadata, boundaries
from mstar.layers.attention.triton import TritonPagedAttention
from mstar.layers.staging import upload
from mstar.layers.storage import KVStorage

_WORKSPACE_BYTES = 512 << 20


@functools.cache
def _workspace(device: torch.device) -> Tensor:
    """Scratch for one kernel at a time, so all wrappers on the device share it."""
    return torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device=device)


def _pinned(array: np.ndarray) -> Tensor:
    return torch.from_numpy(array.astype(np.int32)).pin_memory()


def _last_page_lengths(metadata: AttentionMetadata) -> np.ndarray:
    return (metadata.kv_lengths - 1) % metadata.page_size + 1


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
    planned_for: bytes = b""


class FlashPagedAttention(TritonPagedAttention):
    def __init__(
        self,
        storage: KVStorage,
        heads: int,
        backend: str,
        max_rows: int,
        max_length: int,
        decode_tensor_cores: bool = True,
    ) -> None:
        super().__init__(storage, heads, max_rows, max_length)
        cache, dtype = storage.cache, storage.tensor.dtype
        self._shape = (heads, storage.kv_heads, cache.head_dim, storage.page_size)
        self._dtypes = {"q_data_type": dtype, "kv_data_type": dtype}
        self._general = _Planned(
            flashinfer.BatchPrefillWithPagedKVCacheWrapper(
                _workspace(self._device), backend=backend
            )
        )
        self._bucket: _Planned | None = None
        # Larger batches fill the GPU unsplit, so FlashInfer's merging pass would only copy.
        processors = torch.cuda.get_device_properties(self._device).multi_processor_count
        self._most_split_rows = 2 * processors // storage.kv_heads
        self._decode_tensor_cores = decode_tensor_cores
        self._buckets: dict[int, _Bucket] = {}

    def read(self, layer: int, q: Tensor) -> Tensor:
        if not self._bucket:
            return super().read(layer, q)
        # A bucket's plan is at fixed addresses, so a graph needs no gap for it.
        self._bucket.wrapper.run(q, self._storage.paged[layer], out=(out := q.new_empty(q.shape)))
        return out.view(q.shape[0], -1)

    def _plan(self, metadata: AttentionMetadata, causal: bool, replay: GraphMode) -> None:
        self._bucket = None
        if replay.whole and not self._decode_tensor_cores:
            self._plan_bucket(metadata, _last_page_lengths(metadata))
        else:
            super()._plan(metadata, causal, replay)

    def _plan_prefill(self, metadata: AttentionMetadata, causal: bool) -> None:
        tables = [boundaries(metadata.query_lengths), metadata.page_edges, metadata.pages]
        tables.append(_last_page_lengths(metadata))
        with self._general.replanning() as wrapper:
            wrapper.plan(*map(_pinned, tables), *self._shape, causal=causal, **self._dtypes)

    def _run_prefill(self, layer: int, q: Tensor, out: Tensor) -> None:
        self._general.wrapper.run(q, self._storage.paged[layer], out=out)

    def _plan_bucket(self, metadata: AttentionMetadata, last_lengths: np.ndarray) -> None:
        """For FlashInfer's kernel without tensor cores."""
        tables = [
            metadata.positions,
            metadata.write_slots,
            metadata.page_edges,
            last_lengths,
            metadata.pages,
        ]
        self.positions, self._write_slots, edges_buffer, last_lengths_buffer, pages = upload(
            tables, self._device, self._graph_inputs
        )
        size = len(last_lengths)
        if size not in self._buckets:
            wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
                _workspace(self._device),
                use_cuda_graph=True,
                use_tensor_cores=False,
                paged_kv_indptr_buffer=edges_buffer,
                paged_kv_indices_buffer=self._graph_inputs[pages.storage_offset() :],
                paged_kv_last_page_len_buffer=last_lengths_buffer,
                backend="fa2",
            )
            self._buckets[size] = _Bucket(_Planned(wrapper))
        bucket = self._buckets[size]
        self._bucket = bucket.planned
        # How the work is split depends on page counts alone. Kernels read the rest from buffers.
        if bucket.planned_for != metadata.page_edges.tobytes():
            with bucket.planned.replanning() as wrapper:
                edges, lengths = _pinned(metadata.page_edges), _pinned(last_lengths)
                wrapper.plan(
                    edges,
                    pages,
                    lengths,
                    *self._shape,
                    disable_split_kv=size > self._most_split_rows,
                    **self._dtypes,
                )
            bucket.planned_for = metadata.page_edges.tobytes()


class FlashRaggedAttention(RaggedAttention):
    def __init__(
        self, heads: int, head_dim: int, backend: str, device: torch.device, dtype: torch.dtype
    ) -> None:
        self._heads, self._head_dim, self._dtype = heads, head_dim, dtype
        self._planned = _Planned(
            flashinfer.BatchPrefillWithRaggedKVCacheWrapper(_workspace(device), backend=backend)
        )

    def plan(self, lengths: list[int]) -> None:
        super().plan(lengths)
        edges = _pinned(boundaries(np.array(lengths)))
        with self._planned.replanning() as wrapper:
            wrapper.plan(
                edges, edges, self._heads, self._heads, self._head_dim, q_data_type=self._dtype
            )

    def _attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        out = q.new_empty(q.shape)
        self._planned.wrapper.run(q, k, v, out=out)
        return out.view(q.shape[0], -1)
