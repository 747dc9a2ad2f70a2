"""Keeps a fixed number of streamed completions open, and times their tokens."""

import asyncio
import itertools
import json
import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

import aiohttp

from mstar.bench.workload import Figures, Workload, medians
from mstar.errors import StartupError

_EVENT_END = b"\n\n"


@dataclass
class _Timings:
    first_token: list[float] = field(default_factory=list)
    between_tokens: list[float] = field(default_factory=list)
    per_token: list[float] = field(default_factory=list)


class Load:
    def __init__(
        self, session: aiohttp.ClientSession, url: str, model: str, workload: Workload
    ) -> None:
        self._session = session
        self._url = f"{url}/v1/completions"
        self._model = model
        self._workload = workload

    async def measure(self, concurrency: int) -> Figures:
        workload = self._workload
        await self._run(concurrency, workload.prompts(concurrency, run=-1)[:concurrency])
        runs = range(workload.runs)
        return medians(
            [await self._run(concurrency, workload.prompts(concurrency, r)) for r in runs]
        )

    async def _run(self, concurrency: int, prompts: list[list[int]]) -> Figures:
        timings, remaining, started = _Timings(), iter(prompts), time.perf_counter()
        await asyncio.gather(*(self._client(remaining, timings) for _ in range(concurrency)))
        seconds = time.perf_counter() - started
        gaps = sorted(timings.between_tokens) or [0.0]
        return {
            "tokens_per_second": len(prompts) * self._workload.output_tokens / seconds,
            "first_token_ms": 1e3 * statistics.median(timings.first_token),
            "between_tokens_ms": 1e3 * statistics.median(gaps),
            "between_tokens_mean_ms": 1e3 * statistics.mean(timings.per_token),
            "between_tokens_p99_ms": 1e3 * gaps[int(0.99 * len(gaps))],
        }

    async def _client(self, prompts: Iterator[list[int]], timings: _Timings) -> None:
        for prompt in prompts:
            await self._request(prompt, timings)

    async def _request(self, prompt: list[int], timings: _Timings) -> None:
        wanted = self._workload.output_tokens
        body = {
            "model": self._model,
            "prompt": prompt,
            "max_tokens": wanted,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        reads: list[tuple[float, bytes]] = []
        sent = time.perf_counter()
        async with self._session.post(self._url, json=body) as response:
            if response.status != 200:
                raise StartupError(
                    f"the server answered {response.status}: {await response.text()}"
                )
            # Parsing waits until the end, so that it delays no other stream's clock.
            async for data in response.content.iter_any():
                reads.append((time.perf_counter(), data))
        *_, last, _done, _ = b"".join(data for _, data in reads).split(_EVENT_END)
        usage = json.loads(last.removeprefix(b"data:")).get("usage") or {}
        if usage.get("completion_tokens") != wanted:
            raise StartupError(f"a reply did not have {wanted} tokens; it ended with {last!r}")
        arrivals = [(at, count) for at, data in reads if (count := data.count(b'"text":'))]
        timings.first_token.append(arrivals[0][0] - sent)
        timings.per_token.append((arrivals[-1][0] - arrivals[0][0]) / (wanted - 1))
        # Events that arrive together share the wait. One that holds several tokens counts once,
        # which can only make the server look slower.
        for (before, _), (at, count) in itertools.pairwise(arrivals):
            timings.between_tokens += [(at - before) / count] * count
