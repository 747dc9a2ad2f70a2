"""What all workloads share: their random source, and the figures that a run gives."""

import random
import statistics
from dataclasses import dataclass, field
from typing import Any, ClassVar

Figures = dict[str, float]
# Each piece of a reply's body, with the seconds from sending the request to its arrival.
Reads = list[tuple[float, bytes]]
_LAUNCH = random.getrandbits(64)


@dataclass(frozen=True, kw_only=True)
class Workload:
    """One kind of request, and what its replies say about the server."""

    route: ClassVar[str]
    rounds: int
    runs: int
    options: dict[str, Any] = field(default_factory=dict)

    def bodies(self, model: str, concurrency: int, run: int) -> list[Any]:
        """Per request, a JSON object or a form."""
        raise NotImplementedError

    def figures(self, replies: list[Reads], seconds: float) -> Figures:
        raise NotImplementedError


def fresh_random(*scope: object) -> random.Random:
    """Seeded apart from any earlier benchmark, whose inputs the server may still have cached."""
    return random.Random(repr((_LAUNCH, *scope)))


def percentile(values: list[float], share: float) -> float:
    return sorted(values)[int(share * len(values))]


def medians(runs: list[Figures]) -> Figures:
    return {name: round(statistics.median(run[name] for run in runs), 3) for name in runs[0]}
