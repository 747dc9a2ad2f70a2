"""Plans on their way from a leader to the ranks in lockstep with it."""

from collections.abc import Collection
from dataclasses import dataclass

import msgspec

from mstar.scheduler.output import SchedulerOutput
from mstar.transport.messages import ExecuteStep


@dataclass
class TPGroup:
    """Followers have no say over these nodes and states: they run what they are sent, in order."""

    # Empty unless this rank leads.
    followers: tuple[int, ...]
    nodes: Collection[str]
    states: Collection[str]
    steps: int = 0

    def share(self, scheduled: SchedulerOutput) -> ExecuteStep | None:
        """The part of a plan that the followers must run too, if there is any."""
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
            raise RuntimeError(f"expected plan {self.steps} from the leader, not {message.number}")
        return msgspec.convert(message.scheduled, SchedulerOutput)
