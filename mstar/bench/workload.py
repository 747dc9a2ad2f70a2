"""What all workloads share: their random source, and the figures that a run gives."""

import random
import statistics

Figures = dict[str, float]
_LAUNCH = random.getrandbits(64)


def fresh_random(*scope: object) -> random.Random:
    """Seeded apart from any earlier benchmark, whose inputs the server may still have cached."""
    return random.Random(repr((_LAUNCH, *scope)))


def percentile(values: list[float], share: float) -> float:
    return sorted(values)[int(share * len(values))]


def medians(runs: list[Figures]) -> Figures:
    return {name: round(statistics.median(run[name] for run in runs), 3) for name in runs[0]}
