"""Sums of small tensors through the peers' memory, which spares NCCL's latency.

Making one touches only its own rank, and raises if this rank cannot take part. `connect` is
collective. A call is capturable, and gives None for a tensor that is left to NCCL.
"""

from typing import Any, Protocol

import torch
from torch import Tensor

from mstar.distributed.parallel import Group

# The kernels move 16 bytes at a time.
_VECTOR_BYTES = 16
# FlashInfer gives a row one thread per vector, and a block has at most 1024.
_MAX_FLASHINFER_WIDTH = 8192


class CustomAllReduce(Protocol):
    def connect(self) -> None: ...

    def __call__(self, x: Tensor) -> Tensor | None: ...


def _fits(x: Tensor, max_bytes: int) -> bool:
    return 0 < x.nbytes <= max_bytes and not x.nbytes % _VECTOR_BYTES and x.is_contiguous()


class SymmetricAllReduce:
    """On PyTorch's symmetric memory: each rank reads its peers, or the switch adds for them."""

    def __init__(self, group: Group, max_bytes: int, device: torch.device, multicast: bool) -> None:
        from torch.distributed import _symmetric_memory

        self._rendezvous = _symmetric_memory.rendezvous
        self._name, self._multicast = group.process_group.group_name, multicast
        self._buffer = _symmetric_memory.empty(max_bytes, dtype=torch.uint8, device=device)

    def connect(self) -> None:
        handle = self._rendezvous(self._buffer, self._name)
        if self._multicast and not handle.multicast_ptr:
            raise RuntimeError("the GPUs or their driver offer no multicast")

    def __call__(self, x: Tensor) -> Tensor | None:
        if x.dtype not in (torch.bfloat16, torch.float32) or not _fits(x, len(self._buffer)):
            return None
        # Both kernels end at a barrier, so no peer still reads the last sum's input.
        staged = self._buffer[: x.nbytes].view(x.dtype).copy_(x.view(-1))
        if self._multicast:
            torch.ops.symm_mem.multimem_all_reduce_(staged, "sum", self._name)
            return x.copy_(staged.view(x.shape))
        return torch.ops.symm_mem.one_shot_all_reduce(staged, "sum", self._name).view(x.shape)


class FlashInferAllReduce:
    def __init__(self, group: Group, max_bytes: int) -> None:
        if group.size not in (2, 4, 8, 16):
            raise RuntimeError(f"FlashInfer has no kernel for {group.size} ranks")
        from flashinfer import comm
        from flashinfer.comm.trtllm_ar import get_trtllm_comm_module

        # The build can fail on one rank alone, so it comes before anything collective.
        get_trtllm_comm_module()
        self._comm, self._group, self._max_bytes = comm, group, max_bytes
        self._workspace: Any = None

    def connect(self) -> None:
        # Only the product of the two sizes bounds a message, so one workspace serves any width.
        self._workspace = self._comm.create_allreduce_fusion_workspace(
            backend="trtllm",
            world_size=self._group.size,
            rank=self._group.rank,
            max_token_num=self._max_bytes // _VECTOR_BYTES,
            hidden_dim=_VECTOR_BYTES // torch.bfloat16.itemsize,
            dtype=torch.bfloat16,
            group=self._group.process_group,
        )

    def __call__(self, x: Tensor) -> Tensor | None:
        if x.dtype != torch.bfloat16 or x.ndim != 2 or not _fits(x, self._max_bytes):
            return None
        if x.shape[1] * x.itemsize % _VECTOR_BYTES or x.shape[1] > _MAX_FLASHINFER_WIDTH:
            return None
        total = torch.empty_like(x)
        pattern = self._comm.AllReduceFusionPattern.kAllReduce
        self._comm.allreduce_fusion(
            x, self._workspace, pattern, output=total, use_oneshot=True, fp32_acc=True
        )
        return total
