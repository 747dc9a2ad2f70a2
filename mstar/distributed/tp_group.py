"""Keeps the ranks of a tensor- or sequence-parallel group on the same step."""

import datetime
import logging
import os
import traceback
from collections.abc import Collection
from dataclasses import dataclass

import msgspec
import torch
import torch.distributed as dist

from mstar.scheduler.output import SchedulerOutput
from mstar.transport.messages import ExecuteStep

log = logging.getLogger(__name__)

# How far a rank may lag behind one that has failed. It is below the default heartbeat_timeout_s.
FAILURE_TIMEOUT = datetime.timedelta(seconds=20)


@dataclass
class TPGroup:
    """Followers have no say over these nodes and states: they run what they are sent, in order."""

    # Empty unless this rank leads.
    followers: tuple[int, ...]
    nodes: Collection[str]
    states: Collection[str]
    steps: int = 0
    # The forwards and cache moves that the ranks have begun together, retries included.
    launches: int = 0

    def share(self, scheduled: SchedulerOutput) -> ExecuteStep | None:
        """The part of a step that the followers must run too, if there is any."""
        if not self.followers:
            return None
        shared = SchedulerOutput(
            scheduled.forget,
            [cache_op for cache_op in scheduled.cache_ops if cache_op.resource in self.states],
        )
        if scheduled.node in self.nodes:
            shared.node, shared.forward = scheduled.node, scheduled.forward
            shared.causal, shared.rows = scheduled.causal, scheduled.rows
        if not (shared.forget or shared.cache_ops or shared.rows):
            return None
        self.steps += 1
        return ExecuteStep(self.steps, shared)

    def adopt(self, message: ExecuteStep) -> SchedulerOutput:
        self.steps += 1
        if message.number != self.steps:
            raise RuntimeError(f"expected step {self.steps} from the leader, not {message.number}")
        return msgspec.convert(message.scheduled, SchedulerOutput)

    def failed_alike(self, error: Exception) -> bool:
        """Whether all ranks raised this in the same place. Exits unless all failed in this launch.

        A rank reports only once its device is idle, so if all report, no collective is left
        unmatched. Otherwise the others may be waiting in one, which nothing can undo. Without this,
        one bad request would stop the server: see tests/worker/test_out_of_memory.py.
        """
        frames = traceback.walk_tb(error.__traceback__)
        place = f"{type(error).__name__} {[line for _, line in frames]}"
        keys = [f"failure/{self.launches}/{rank}" for rank in range(dist.get_world_size())]
        store, own = dist.distributed_c10d._get_default_store(), keys[dist.get_rank()]
        try:
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            store.set(own, place)
            store.wait(keys, FAILURE_TIMEOUT)
            return all(store.get(key).decode() == place for key in keys)
        except RuntimeError:
            log.critical("Exiting, as the other ranks cannot give up this step", exc_info=error)
            # Our exit may make their collective raise, and they must not then go on without us.
            store.delete_key(own)
            # An ordinary exit would wait for the collectives.
            os._exit(1)
