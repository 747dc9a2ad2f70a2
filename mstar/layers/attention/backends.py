"""Picks and builds the back end of each attention resource."""

import functools
import logging
from collections.abc import Callable
from typing import TypeVar

import numpy as np
import torch

from mstar.config.schema import AttentionSettings
from mstar.errors import StartupError
from mstar.graph.resources import Attention
from mstar.kv_cache.pool import PADDING_PAGE, Span
from mstar.layers.attention.base import PagedAttention, RaggedAttention
from mstar.layers.attention.dense import DensePagedAttention, DenseRaggedAttention
from mstar.layers.attention.grouped import GroupedAttention
from mstar.layers.attention.metadata import Variant
from mstar.layers.storage import KVStorage

log = logging.getLogger(__name__)

T = TypeVar("T")

_FLASHINFER_HEAD_DIMS = (64, 128, 256)
_TRITON_HEAD_DIMS = range(32, 257, 16)


def build_paged(
    attention: Attention,
    settings: AttentionSettings,
    storage: KVStorage,
    max_rows: int,
    max_length: int,
) -> PagedAttention:
    groups, backends = storage.cache.groups, []
    for number, group in enumerate(groups):
        variant = Variant(attention.scale, attention.softcap, group.window, number, len(groups))
        backends.append(_build_group(attention, settings, storage, variant, max_rows, max_length))
    return GroupedAttention(storage, attention.heads, backends) if groups[1:] else backends[0]


def _build_group(
    attention: Attention,
    settings: AttentionSettings,
    storage: KVStorage,
    variant: Variant,
    max_rows: int,
    max_length: int,
) -> PagedAttention:
    if not has_kernels(attention, settings, storage.tensor.is_cuda, storage.tensor.dtype):
        return DensePagedAttention(storage, attention.heads, variant)
    from mstar.layers.attention.triton import TritonPagedAttention

    shared = storage, attention.heads, variant, max_rows, max_length

    def on_flashinfer() -> PagedAttention:
        from mstar.layers.attention.flash import FlashPagedAttention

        paged = FlashPagedAttention(*shared, settings.flashinfer_backend)
        pages = np.int32(PADDING_PAGE).tobytes() * variant.groups
        paged.plan([Span("", pages, 0, 1, 0)], [1], causal=True)
        return paged

    return _try_flashinfer(attention, settings, on_flashinfer) or TritonPagedAttention(*shared)


def build_ragged(
    attention: Attention, settings: AttentionSettings, device: torch.device, dtype: torch.dtype
) -> RaggedAttention:
    def on_flashinfer() -> RaggedAttention:
        from mstar.layers.attention.flash import FlashRaggedAttention

        backend = settings.flashinfer_backend
        ragged = FlashRaggedAttention(attention.heads, attention.head_dim, backend, device, dtype)
        ragged.plan([1])
        return ragged

    if not has_kernels(attention, settings, device.type == "cuda", dtype):
        return DenseRaggedAttention()
    return _try_flashinfer(attention, settings, on_flashinfer) or DenseRaggedAttention()


def has_kernels(
    attention: Attention, settings: AttentionSettings, on_gpu: bool, dtype: torch.dtype
) -> bool:
    """False if it runs on SDPA. Refuses a back end that no installation could serve."""
    if settings.backend == "dense":
        return False
    if obstacle := find_obstacle(attention, on_gpu, dtype):
        _refuse_if_required(attention, settings, obstacle)
    elif settings.backend == "flashinfer" and attention.head_dim not in _FLASHINFER_HEAD_DIMS:
        _refuse_if_required(attention, settings, f"it lacks heads of size {attention.head_dim}")
    return obstacle is None


def find_obstacle(attention: Attention, on_gpu: bool, dtype: torch.dtype) -> str | None:
    """Why this attention must run on SDPA, if it must."""
    if not on_gpu:
        return "there is no GPU"
    if dtype == torch.float32:
        return "the faster kernels do not take float32"
    if attention.head_dim not in (_TRITON_HEAD_DIMS if attention.cache else _FLASHINFER_HEAD_DIMS):
        return f"there is no faster kernel for heads of size {attention.head_dim}"
    return None


def _refuse_if_required(attention: Attention, settings: AttentionSettings, obstacle: str) -> None:
    if settings.backend != "auto":
        name = "FlashInfer" if settings.backend == "flashinfer" else "the Triton kernels"
        raise StartupError(
            f"resources.{attention.name}: cannot use {name}, as {obstacle}; "
            "set 'backend: auto' to take what can run here"
        )


def _try_flashinfer(
    attention: Attention, settings: AttentionSettings, build: Callable[[], T]
) -> T | None:
    """`build` makes a first plan, which compiles FlashInfer's kernels or loads prebuilt ones."""
    if settings.backend == "triton" or attention.head_dim not in _FLASHINFER_HEAD_DIMS:
        return None
    try:
        return build()
    except torch.OutOfMemoryError:
        raise
    except (ImportError, OSError, RuntimeError) as error:
        log.debug("FlashInfer failed", exc_info=True)
        if isinstance(error, ModuleNotFoundError) and error.name == "flashinfer":
            obstacle = "it is not installed (run 'mstar install cuda')"
        else:
            cause = str(error).strip().partition("\n")[0]
            obstacle = f"its kernels, which need nvcc and a C++ compiler, cannot be built: {cause}"
        _refuse_if_required(attention, settings, obstacle)
        _announce_fallback(obstacle)
        return None


@functools.cache
def _announce_fallback(obstacle: str) -> None:
    log.warning("Attention runs on Triton kernels and SDPA rather than FlashInfer, as %s", obstacle)
