"""Keeps a fixed number of requests open against a server, run after run."""

import asyncio
import time
from dataclasses import dataclass
from typing import Any

import aiohttp

from mstar.bench.workload import Figures, Reads, Workload, medians
from mstar.errors import StartupError


@dataclass(frozen=True)
class Load:
    session: aiohttp.ClientSession
    url: str
    model: str
    # If there are any, the requests name these in turn.
    adapters: tuple[str, ...] = ()

    async def measure(self, work: Workload, concurrency: int) -> Figures:
        """Medians of the runs after a warm-up."""
        await self.run(work, concurrency, self._bodies(work, concurrency, -1)[:concurrency])
        bodies = (self._bodies(work, concurrency, run) for run in range(work.runs))
        return medians([await self.run(work, concurrency, run) for run in bodies])

    async def run(self, work: Workload, concurrency: int, bodies: list[Any]) -> Figures:
        replies: list[Reads] = []
        remaining, started = iter(bodies), time.perf_counter()

        async def client() -> None:
            for body in remaining:
                replies.append(await self._post(work.route, body))

        clients = [asyncio.create_task(client()) for _ in range(concurrency)]
        try:
            await asyncio.gather(*clients)
        finally:
            for task in clients:
                task.cancel()
        # Parsing waits until the end, so that it delays no stream's clock.
        return work.figures(replies, time.perf_counter() - started)

    def _bodies(self, work: Workload, concurrency: int, run: int) -> list[Any]:
        by_name = [work.bodies(name, concurrency, run) for name in self.adapters or [self.model]]
        return [by_name[index % len(by_name)][index] for index in range(len(by_name[0]))]

    async def _post(self, route: str, body: Any) -> Reads:
        json, form = (body, None) if isinstance(body, dict) else (None, body)
        sent = time.perf_counter()
        async with self.session.post(self.url + route, json=json, data=form) as response:
            if response.status != 200:
                raise StartupError(f"{route} answered {response.status}: {await response.text()}")
            return [
                (time.perf_counter() - sent, data) async for data in response.content.iter_any()
            ]
