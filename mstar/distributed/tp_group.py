"""Plans on their way from a leader to the ranks in lockstep with it."""

from collections.abc import Collection
from dataclasses import dataclass

import msgspec

from mstar.scheduler.output import Plan
from mstar.transport.messages import Follow


@dataclass
class Team:
    """Followers have no say over these nodes and states: they run what they are sent, in order."""

    # Empty unless this rank leads.
    followers: tuple[int, ...]
    nodes: Collection[str]
    states: Collection[str]
    plans: int = 0

    def share(self, plan: Plan) -> Follow | None:
        """The part of a plan that the followers must run too, if there is any."""
        if not self.followers:
            return None
        shared = Plan(
            plan.forget, [chore for chore in plan.chores if chore.resource in self.states]
        )
        if plan.node in self.nodes:
            shared.node, shared.forward = plan.node, plan.forward
            shared.causal, shared.rows = plan.causal, plan.rows
        if not (shared.forget or shared.chores or shared.rows):
            return None
        self.plans += 1
        return Follow(self.plans, shared)

    def adopt(self, message: Follow) -> Plan:
        self.plans += 1
        if message.number != self.plans:
            raise RuntimeError(f"expected plan {self.plans} from the leader, not {message.number}")
        return msgspec.convert(message.plan, Plan)
