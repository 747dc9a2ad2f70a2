"""Streamed text completions of fixed length, and the timing of their tokens."""

import itertools
import json
import random
import statistics
from dataclasses import dataclass
from typing import Any

from mstar.bench.workload import Figures, Reads, Workload, fresh_random, percentile
from mstar.errors import StartupError

# Ordinary tokens in any vocabulary.
_TOKEN_IDS = range(100, 500)
_EVENT_END = b"\n\n"


@dataclass(frozen=True, kw_only=True)
class Completions(Workload):
    route = "/v1/completions"

    prompt_tokens: int = 128
    output_tokens: int = 128
    # How many of each prompt's first tokens are the same in all.
    prefix_tokens: int = 0

    def __post_init__(self) -> None:
        if self.output_tokens < 2:
            raise StartupError("--output-tokens must be at least 2, to measure inter-token latency")
        if not 0 <= self.prefix_tokens <= self.prompt_tokens:
            raise StartupError("--prefix-tokens must be between 0 and --prompt-tokens")

    def prompts(self, concurrency: int, run: int) -> list[list[int]]:
        """Distinct for each request and run, and the same for the server and the baseline."""
        prefix = random.Random(0).choices(_TOKEN_IDS, k=self.prefix_tokens)
        generator = fresh_random(self.prefix_tokens, concurrency, run)
        own = self.prompt_tokens - self.prefix_tokens
        return [
            prefix + generator.choices(_TOKEN_IDS, k=own) for _ in range(concurrency * self.rounds)
        ]

    def bodies(self, model: str, concurrency: int, run: int) -> list[dict[str, Any]]:
        shared = self.options | {
            "model": model,
            "max_tokens": self.output_tokens,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        return [shared | {"prompt": prompt} for prompt in self.prompts(concurrency, run)]

    def figures(self, replies: list[Reads], seconds: float) -> Figures:
        streams = [self._arrivals(reads) for reads in replies]
        # Events that arrive together share the wait. One that holds several tokens counts once,
        # which can only make the server look slower.
        intervals = [
            (at - before) / count
            for arrivals in streams
            for (before, _), (at, count) in itertools.pairwise(arrivals)
            for _ in range(count)
        ] or [0.0]
        spans = [arrivals[-1][0] - arrivals[0][0] for arrivals in streams]
        tokens = len(replies) * self.output_tokens
        events = sum(count for arrivals in streams for _, count in arrivals)
        return {
            "tokens_per_second": tokens / seconds,
            "first_token_ms": 1e3 * statistics.median(arrivals[0][0] for arrivals in streams),
            "between_tokens_ms": 1e3 * statistics.median(intervals),
            "between_tokens_mean_ms": 1e3 * statistics.mean(spans) / (self.output_tokens - 1),
            "between_tokens_p99_ms": 1e3 * percentile(intervals, 0.99),
            "tokens_per_event": tokens / events,
        }

    def _arrivals(self, reads: Reads) -> list[tuple[float, int]]:
        events = b"".join(data for _, data in reads).split(_EVENT_END)
        last = events[-3] if len(events) > 2 else b"{}"
        usage = json.loads(last.removeprefix(b"data:")).get("usage") or {}
        if usage.get("completion_tokens") != self.output_tokens:
            raise StartupError(
                f"a reply did not have {self.output_tokens} tokens; it ended with {last!r}"
            )
        return [(at, count) for at, data in reads if (count := data.count(b'"text":'))]
