"""The calls that can share a batch, and whose turn it is among those queues."""

import time
from dataclasses import dataclass, field

from mstar.scheduler.calls import can_step
from mstar.scheduler.state import CallTask

# A listener with less audio than this in hand is about to starve.
_STARVING_SECONDS = 0.25
# Starving work jumps this many turns. It is finite so that all other work still advances.
_STARVING_TURNS = 3
# A frame node's prompts cannot share its decode steps, and so jump this many turns. Requests that
# arrive together then begin together, instead of adding part-filled steps at both ends.
_PROMPT_TURNS = 3
# The most turns that a walk gives up to gather a batch.
_GATHERING_TURNS = 32
# With more adapters than slots, one gives way after this many steps. Each change costs a copy.
_ADAPTER_STEPS = 8


@dataclass(eq=False)
class BatchQueue:
    node: str
    forward: str | None
    causal: bool
    resources: frozenset[str]
    gathers: bool
    max_rows: int
    samples_frames: bool
    # Loops, such as decodes, which take a step in every batch.
    running: dict[CallTask, None] = field(default_factory=dict)
    # Single calls in order of arrival. A prompt stays here until its last chunk has run.
    waiting: dict[CallTask, None] = field(default_factory=dict)
    turns_waited: int = 0
    # It has a step ready for the most urgent requests, which then count as starving.
    is_urgent: bool = False
    steps: int = 0
    # The LoRA adapters of its calls. Those in front have the slots.
    adapters: list[int] = field(default_factory=list)

    def tasks(self) -> list[CallTask]:
        return [*self.running, *self.waiting]

    def place_of(self, task: CallTask) -> dict[CallTask, None]:
        return self.running if task.call.loop else self.waiting

    def in_order(self) -> list[CallTask]:
        """Running before waiting. If not all fit, listeners with the least audio go first."""
        tasks = self.tasks()
        if len(tasks) > self.max_rows:
            soon = time.monotonic() + _STARVING_SECONDS
            tasks.sort(key=lambda task: task.request.plays_until or soon)
        return tasks

    def favour_adapters(self, tasks: list[CallTask], slots: int) -> None:
        """Puts the tasks last whose adapters have no turn. They get the slots that stay unused."""
        present = dict.fromkeys(task.adapter for task in tasks if task.adapter)
        line = self.adapters = list(
            dict.fromkeys(a for a in self.adapters if a in present) | present
        )
        if len(line) > slots:
            if self.steps >= _ADAPTER_STEPS:
                self.steps = 0
                line.append(line.pop(0))
            place = {adapter: index for index, adapter in enumerate(line[slots:], 1)}
            tasks.sort(key=lambda task: place.get(task.adapter, 0))

    def urgency(self) -> int:
        head_start = _PROMPT_TURNS if self.samples_frames and self.waiting else 0
        return self.turns_waited + head_start + _STARVING_TURNS * self._is_starving()

    def is_gathering(self) -> bool:
        """Whether it would rather wait for a fuller batch."""
        if not self.gathers or self.turns_waited >= _GATHERING_TURNS or self._is_starving():
            return False
        # Loops wait only for each other, but further single calls may yet arrive.
        wanted = min(self.max_rows, len(self.running) or self.max_rows)
        return len(self.waiting) + sum(map(can_step, self.running)) < wanted

    def _is_starving(self) -> bool:
        soon = time.monotonic() + _STARVING_SECONDS
        listeners = (task.request.plays_until or soon for task in self.tasks())
        return self.is_urgent or any(until < soon for until in listeners)
