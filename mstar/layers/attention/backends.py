"""Picks and builds the back end of each attention resource."""

import importlib.util
import logging

import torch

from mstar.config.schema import AttentionSettings
from mstar.errors import StartupError
from mstar.graph.resources import Attention
from mstar.layers.attention.base import PagedAttention, RaggedAttention
from mstar.layers.attention.dense import DensePagedAttention, DenseRaggedAttention
from mstar.layers.storage import KVStorage

log = logging.getLogger(__name__)

_FLASHINFER_HEAD_DIMS = (64, 128, 256)


def build_paged(
    attention: Attention,
    settings: AttentionSettings,
    storage: KVStorage,
    max_rows: int,
    max_length: int,
) -> PagedAttention:
    if not _uses_flashinfer(attention, settings, storage.tensor.device, storage.tensor.dtype):
        return DensePagedAttention(storage, attention.heads)
    from mstar.layers.attention.flash import FlashPagedAttention

    backend = settings.flashinfer_backend
    return FlashPagedAttention(storage, attention.heads, backend, max_rows, max_length)


def build_ragged(
    attention: Attention, settings: AttentionSettings, device: torch.device, dtype: torch.dtype
) -> RaggedAttention:
    if not _uses_flashinfer(attention, settings, device, dtype):
        return DenseRaggedAttention()
    from mstar.layers.attention.flash import FlashRaggedAttention

    backend = settings.flashinfer_backend
    ragged = FlashRaggedAttention(attention.heads, attention.head_dim, backend, device, dtype)
    # The first plan compiles the kernels, which no request should wait for.
    ragged.plan([1])
    return ragged


def _uses_flashinfer(
    attention: Attention, settings: AttentionSettings, device: torch.device, dtype: torch.dtype
) -> bool:
    if settings.backend == "dense":
        return False
    if device.type != "cuda":
        obstacle = "there is no GPU"
    elif dtype == torch.float32:
        obstacle = "it does not take float32"
    elif attention.head_dim not in _FLASHINFER_HEAD_DIMS:
        obstacle = f"it has no kernel for heads of size {attention.head_dim}"
    elif importlib.util.find_spec("flashinfer") is None:
        obstacle = "it is not installed (pip install '.[cuda]' in the checkout)"
    else:
        return True
    if settings.backend == "flashinfer":
        raise StartupError(f"resources.{attention.name}: cannot use FlashInfer, as {obstacle}")
    if device.type == "cuda":
        log.warning(
            "%r runs on PyTorch's SDPA rather than FlashInfer, as %s", attention.name, obstacle
        )
    return False
