"""All-reduces of small tensors through the peers' memory, which spares NCCL's latency.

Making one touches only its own rank, and raises if this rank cannot take part. `connect` is
collective. A call is capturable, and gives None for a tensor that is left to NCCL.
"""

import itertools
import logging
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from mstar.config.schema import EngineConfig
from mstar.distributed.parallel import Group, Parallel

log = logging.getLogger(__name__)

# The kernels move 16 bytes at a time.
_VECTOR_BYTES = 16
# FlashInfer gives a row one thread per vector, and a block has at most 1024.
_MAX_FLASHINFER_WIDTH = 8192


def _fits(x: Tensor, max_bytes: int) -> bool:
    return 0 < x.nbytes <= max_bytes and not x.nbytes % _VECTOR_BYTES and x.is_contiguous()


class SymmetricAllReduce:
    """On PyTorch's symmetric memory: each rank reads its peers, or the switch adds for them."""

    def __init__(self, group: Group, max_bytes: int, device: torch.device, multicast: bool) -> None:
        from torch._C._autograd import DeviceType
        from torch._C._distributed_c10d import _SymmetricMemory
        from torch.distributed import _symmetric_memory

        if multicast and not _SymmetricMemory.has_multicast_support(DeviceType.CUDA, device.index):
            raise RuntimeError("the GPUs or their driver offer no multicast")
        self._rendezvous = _symmetric_memory.rendezvous
        self._name, self._multicast = group.process_group.group_name, multicast
        self._buffer = _symmetric_memory.empty(max_bytes, dtype=torch.uint8, device=device)

    def connect(self) -> None:
        handle = self._rendezvous(self._buffer, self._name)
        if self._multicast and not handle.multicast_ptr:
            raise RuntimeError("multicast cannot be set up; choose another tp_allreduce")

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


def with_custom_all_reduce(
    parallel: Parallel,
    ranks: tuple[int, ...],
    config: EngineConfig,
    device: torch.device,
    dtype: torch.dtype,
) -> Parallel:
    """Gives the groups the all-reduce that `tp_allreduce` names, on every rank or on none."""
    if config.tp_allreduce == "nccl":
        return parallel
    groups, reason = (parallel.tensor, parallel.sequence), None
    try:
        made = [_make(g, ranks, config, device, dtype) if g.size > 1 else None for g in groups]
    except Exception as error:
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
    # The specification asks for a fallback if any rank cannot take part, as when its build fails,
    # and the others would wait for it in `connect`. tests/distributed/test_all_reduce.py has this.
    failed = parallel.whole.gather(torch.tensor([int(bool(reason))], device=device)).tolist()
    if any(failed):
        if failed.index(1) == parallel.whole.rank:
            setting = f"tp_allreduce: {config.tp_allreduce}"
            log.warning("Using the ordinary all-reduce instead of '%s': %s", setting, reason)
        return parallel
    for all_reduce in filter(None, made):
        all_reduce.connect()
    tensor, sequence = (replace(g, custom_all_reduce=m) for g, m in zip(groups, made, strict=True))
    return replace(parallel, tensor=tensor, sequence=sequence)


def _make(
    group: Group,
    ranks: tuple[int, ...],
    config: EngineConfig,
    device: torch.device,
    dtype: torch.dtype,
) -> SymmetricAllReduce | FlashInferAllReduce:
    if device.type != "cuda":
        raise RuntimeError("there is no GPU")
    for own, peer in itertools.permutations(map(config.device_of, ranks), 2):
        if own == peer:
            raise RuntimeError("two of the ranks share a GPU")
        if not torch.cuda.can_device_access_peer(own, peer):
            raise RuntimeError(f"GPU {own} cannot reach the memory of GPU {peer}")
    if dtype == torch.half or (dtype == torch.float32 and config.tp_allreduce == "flashinfer"):
        raise RuntimeError(f"it does not take {dtype}")
    max_bytes = config.tp_allreduce_max_kb << 10
    if config.tp_allreduce == "flashinfer":
        return FlashInferAllReduce(group, max_bytes)
    return SymmetricAllReduce(group, max_bytes, device, config.tp_allreduce == "symm_multimem")
