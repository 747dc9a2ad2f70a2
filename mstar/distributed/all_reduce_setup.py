"""Gives lockstep groups the all-reduce that `tp_allreduce` names, on every rank or on none."""

import logging
from collections.abc import Callable
from dataclasses import replace

import torch

from mstar.config.placement import Instance
from mstar.config.schema import EngineConfig
from mstar.distributed.custom_all_reduce import (
    CustomAllReduce,
    FlashInferAllReduce,
    SymmetricAllReduce,
)
from mstar.distributed.parallel import Group, Parallel

log = logging.getLogger(__name__)


def with_custom_all_reduce(
    parallel: Parallel,
    instance: Instance,
    config: EngineConfig,
    device: torch.device,
    dtype: torch.dtype,
) -> Parallel:
    if config.tp_allreduce == "nccl":
        return parallel
    max_bytes = config.tp_allreduce_max_kb << 10

    def make(group: Group) -> CustomAllReduce:
        _check_devices([config.device_of(rank) for rank in instance.ranks], device)
        if dtype == torch.half or (dtype == torch.float32 and config.tp_allreduce == "flashinfer"):
            raise RuntimeError(f"it does not take {dtype}")
        if config.tp_allreduce == "flashinfer":
            return FlashInferAllReduce(group, max_bytes)
        return SymmetricAllReduce(group, max_bytes, device, config.tp_allreduce == "symm_multimem")

    return attach(parallel, make, device, f"tp_allreduce: {config.tp_allreduce}")


def attach(
    parallel: Parallel, make: Callable[[Group], CustomAllReduce], device: torch.device, what: str
) -> Parallel:
    """The ranks vote after each stage, so none enters a collective that another has given up on."""
    split = {"tensor": parallel.tensor, "sequence": parallel.sequence}
    sums: dict[str, CustomAllReduce] = {}

    def succeeds(stage: Callable[[str], object], kind: str) -> bool:
        reason = None
        try:
            stage(kind)
        except Exception as error:
            reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        failed = parallel.whole.gather(torch.tensor([int(bool(reason))], device=device)).tolist()
        if reason and failed.index(1) == parallel.whole.rank:
            log.warning("Using the ordinary all-reduce instead of '%s': %s", what, reason)
        return not any(failed)

    stages: list[Callable[[str], object]] = [
        lambda kind: sums.setdefault(kind, make(split[kind])),
        lambda kind: sums[kind].connect(),
        lambda kind: _rehearse(sums[kind], split[kind], device),
    ]
    kinds = [kind for kind, group in split.items() if group.size > 1]
    if not all(succeeds(stage, kind) for stage in stages for kind in kinds):
        return parallel
    tensor, sequence = (
        replace(group, custom_all_reduce=sums.get(kind)) for kind, group in split.items()
    )
    return replace(parallel, tensor=tensor, sequence=sequence)


def _check_devices(indices: list[int], device: torch.device) -> None:
    if device.type != "cuda":
        raise RuntimeError("there is no GPU")
    if len(set(indices)) < len(indices):
        raise RuntimeError("two of the ranks share a GPU")
    for peer in indices:
        if peer != device.index and not torch.cuda.can_device_access_peer(device, peer):
            raise RuntimeError(f"GPU {device.index} cannot reach the memory of GPU {peer}")


def _rehearse(custom_all_reduce: CustomAllReduce, group: Group, device: torch.device) -> None:
    """One sum with a known answer, which also loads the kernel before any capture."""
    total = custom_all_reduce(
        torch.full((2, 256), group.rank + 1.0, dtype=torch.bfloat16, device=device)
    )
    if total is None or not (total == group.size * (group.size + 1) // 2).all():
        raise RuntimeError("a trial sum came out wrong")
