"""The requests of a benchmark, and the figures that a run gives."""

import random
import statistics
from dataclasses import dataclass

Figures = dict[str, float]
# Ordinary tokens in any vocabulary.
_TOKEN_IDS = range(100, 500)


@dataclass(frozen=True)
class Workload:
    prompt_tokens: int
    output_tokens: int
    rounds: int
    runs: int

    def prompts(self, concurrency: int, run: int) -> list[list[int]]:
        """Distinct for each request and run, and the same for the server and the baseline."""
        generator = random.Random(f"{concurrency}/{run}")
        count = concurrency * self.rounds
        return [generator.choices(_TOKEN_IDS, k=self.prompt_tokens) for _ in range(count)]


def medians(runs: list[Figures]) -> Figures:
    return {name: round(statistics.median(run[name] for run in runs), 3) for name in runs[0]}
