"""The requests of a benchmark, and the figures that a run gives."""

import random
import statistics
from dataclasses import dataclass

Figures = dict[str, float]
# Ordinary tokens in any vocabulary.
_TOKEN_IDS = range(100, 500)
_LAUNCH = random.getrandbits(64)


@dataclass(frozen=True)
class Workload:
    prompt_tokens: int
    output_tokens: int
    rounds: int
    runs: int
    # How many of each prompt's first tokens are the same in all.
    prefix_tokens: int = 0

    def prompts(self, concurrency: int, run: int) -> list[list[int]]:
        """Distinct for each request and run, and the same for the server and the baseline."""
        prefix = random.Random(0).choices(_TOKEN_IDS, k=self.prefix_tokens)
        # Seeded apart from any earlier benchmark, whose prompts the server may still have cached.
        generator = random.Random(f"{_LAUNCH}/{self.prefix_tokens}/{concurrency}/{run}")
        own = self.prompt_tokens - self.prefix_tokens
        return [
            prefix + generator.choices(_TOKEN_IDS, k=own) for _ in range(concurrency * self.rounds)
        ]


def medians(runs: list[Figures]) -> Figures:
    return {name: round(statistics.median(run[name] for run in runs), 3) for name in runs[0]}
