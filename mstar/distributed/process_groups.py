"""Joins a worker to the other ranks of its tensor- or sequence-parallel instance."""

import datetime
import os
from pathlib import Path

import torch
import torch.distributed as dist

from mstar.config.placement import Instance
from mstar.config.schema import EngineConfig
from mstar.distributed.parallel import Group, Parallel


def join(
    instance: Instance, rank: int, config: EngineConfig, device: torch.device, folder: Path
) -> Parallel:
    """Each instance is a torch.distributed world of its own, so replicas never wait for each other.

    Ranks that differ only in their place in the sequence are neighbours, and so are their heads.
    """
    size, index = len(instance.ranks), instance.ranks.index(rank)
    # All ranks are on this host, so nothing needs to listen beyond it.
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    if len({config.device_of(member) for member in instance.ranks}) < size:
        # NCCL refuses two ranks on one GPU unless it takes them for different hosts.
        os.environ.update(NCCL_HOSTID=f"mstar-rank-{rank}", NCCL_IB_DISABLE="1")
    timeout = datetime.timedelta(seconds=config.dist_timeout_s) if config.dist_timeout_s else None
    dist.init_process_group(
        "nccl" if device.type == "cuda" else "gloo",
        init_method=f"file://{folder}/rendezvous-{instance.leader}",
        world_size=size,
        rank=index,
        timeout=timeout,
    )
    whole = Group(index, size, dist.group.WORLD)

    def own_group(candidates: list[range]) -> Group:
        if len(candidates[0]) in (1, size):
            return whole if len(candidates) == 1 else Group()
        # Every rank must take part in making every group.
        groups = {members: dist.new_group(list(members), timeout) for members in candidates}
        members = next(members for members in candidates if index in members)
        return Group(members.index(index), len(members), groups[members])

    sp_size = size // instance.tp_size
    return Parallel(
        tensor=own_group([range(first, size, sp_size) for first in range(sp_size)]),
        sequence=own_group([range(first, first + sp_size) for first in range(0, size, sp_size)]),
        whole=whole,
    )


def start_serving(parallel: Parallel, device: torch.device) -> None:
    """Connects NCCL before a request waits for it, and lifts `dist_timeout_s`."""
    parallel.whole.all_reduce(torch.zeros(1, device=device)).item()
    backend = dist.constants
    default = (
        backend.default_pg_nccl_timeout if device.type == "cuda" else backend.default_pg_timeout
    )
    for group in (parallel.tensor, parallel.sequence, parallel.whole):
        if group.process_group and default:
            dist.distributed_c10d._set_pg_timeout(default, group.process_group)
