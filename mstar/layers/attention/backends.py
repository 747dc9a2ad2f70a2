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
from mstar.layers.storage import KVStorage

log = logging.getLogger(__name__)

T = TypeVar("T")

_KERNEL_HEAD_DIMS = (64, 128, 256)


def build_paged(
    attention: Attention,
    settings: AttentionSettings,
    storage: KVStorage,
    max_rows: int,
    max_length: int,
) -> PagedAttention:
    if not has_kernels(attention, settings, storage.tensor.is_cuda, storage.tensor.dtype):
        return DensePagedAttention(storage, attention.heads)
    from mstar.layers.attention.triton import TritonPagedAttention

    def on_flashinfer() -> PagedAttention:
        from mstar.layers.attention.flash import FlashPagedAttention

        backend = settings.flashinfer_backend
        paged = FlashPagedAttention(storage, attention.heads, backend, max_rows, max_length)
        paged.plan([Span("", np.int32(PADDING_PAGE).tobytes(), 0, 1, 0)], [1], causal=True)
        return paged

    return _try_flashinfer(attention, settings, on_flashinfer) or TritonPagedAttention(
        storage, attention.heads, max_rows, max_length
    )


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
    return obstacle is None


def find_obstacle(attention: Attention, on_gpu: bool, dtype: torch.dtype) -> str | None:
    """Why this attention must run on SDPA, if it must."""
    if not on_gpu:
        return "there is no GPU"
    if dtype == torch.float32:
        return "the faster kernels do not take float32"
    if attention.head_dim not in _KERNEL_HEAD_DIMS:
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
    if settings.backend == "triton":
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
