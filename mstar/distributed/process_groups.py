"""Joins a worker to the other ranks of its tensor- or sequence-parallel instance."""

import datetime
import os
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist

from mstar.config.placement import Instance
from mstar.config.schema import EngineConfig
from mstar.distributed.parallel import Group, Parallel


def places_of(instance: Instance, rank: int) -> Parallel:
    """A rank's places in its groups, with no process groups: enough to build modules.

    Ranks that differ only in their place in the sequence are neighbours, and so are their heads.
    """
    index = instance.ranks.index(rank)
    return Parallel(
        tensor=Group(index // instance.sp_size, instance.tp_size),
        sequence=Group(index % instance.sp_size, instance.sp_size),
        whole=Group(index, len(instance.ranks)),
    )


def join(
    instance: Instance, rank: int, config: EngineConfig, device: torch.device, folder: Path
) -> Parallel:
    """Each instance is a torch.distributed world of its own, so no replica waits for another."""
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
    places = places_of(instance, rank)

    def connect(group: Group, members: list[list[int]]) -> Group:
        if group.size in (1, size):
            return replace(group, process_group=dist.group.WORLD if group.size > 1 else None)
        own, _ = dist.new_subgroups_by_enumeration(members, timeout)
        return replace(group, process_group=own)

    grid = torch.arange(size).view(instance.tp_size, instance.sp_size)
    return Parallel(
        tensor=connect(places.tensor, grid.T.tolist()),
        sequence=connect(places.sequence, grid.tolist()),
        whole=connect(places.whole, []),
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
