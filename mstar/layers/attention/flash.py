"""Attention on FlashInfer, with a kernel of our own for the graphs that decode."""

import functools
from typing import Any

import flashinfer
import numpy as np
import torch
from torch import Tensor

from mstar.layers.attention.base import RaggedAttention
from mstar.layers.attention.metadata import AttentionMetadata, Variant, boundaries
from mstar.layers.attention.triton import TritonPagedAttention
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

    def plan(self, *args: Any, **kwargs: Any) -> None:
        # FlashInfer stages every plan in one pinned buffer, which the last copy must have left.
        self._uploaded.synchronize()
        self.wrapper.plan(*args, **kwargs)
        self._uploaded.record()


class FlashPagedAttention(TritonPagedAttention):
    def __init__(
        self,
        storage: KVStorage,
        heads: int,
        variant: Variant,
        max_rows: int,
        max_length: int,
        backend: str,
    ) -> None:
        super().__init__(storage, heads, variant, max_rows, max_length)
        cache, dtype = storage.cache, storage.tensor.dtype
        self._shape = (heads, storage.kv_heads, cache.head_dim, storage.page_size)
        self._options = {
            "q_data_type": dtype,
            "kv_data_type": dtype,
            "sm_scale": variant.scale,
            "logits_soft_cap": variant.softcap,
            # It counts the keys before the query's own, and -1 means all.
            "window_left": (variant.window or 0) - 1,
        }
        self._prefill = _Planned(
            flashinfer.BatchPrefillWithPagedKVCacheWrapper(
                _workspace(self._device), backend=backend
            )
        )

    def _plan_prefill(self, metadata: AttentionMetadata, causal: bool) -> None:
        tables = [boundaries(metadata.query_lengths), metadata.page_edges, metadata.pages]
        tables.append((metadata.kv_lengths - 1) % metadata.page_size + 1)
        self._prefill.plan(*map(_pinned, tables), *self._shape, causal=causal, **self._options)

    def _run_prefill(self, layer: int, q: Tensor, out: Tensor) -> None:
        self._prefill.wrapper.run(q, self._storage.paged[layer], out=out)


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
        self._planned.plan(
            edges, edges, self._heads, self._heads, self._head_dim, q_data_type=self._dtype
        )

    def _attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        out = q.new_empty(q.shape)
        self._planned.wrapper.run(q, k, v, out=out)
        return out.view(q.shape[0], -1)
