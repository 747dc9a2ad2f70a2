"""One benchmark from end to end: the server first, then the floor and the baseline."""

import asyncio
import contextlib
import dataclasses
import logging
import os
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp

from mstar.bench.completions import Completions
from mstar.bench.speech import Speech
from mstar.bench.transcription import Transcription
from mstar.bench.workload import Figures, Reads, Workload, medians
from mstar.engine.download import fetch
from mstar.errors import StartupError

log = logging.getLogger(__name__)

WORKLOADS: dict[str, type[Workload]] = {
    "completions": Completions,
    "speech": Speech,
    "transcription": Transcription,
}


@dataclass(frozen=True)
class Load:
    """Keeps a fixed number of requests open against a server, run after run."""

    session: aiohttp.ClientSession
    url: str
    model: str

    async def measure(self, work: Workload, concurrency: int) -> Figures:
        """Medians of the runs after a warm-up."""
        await self.run(work, concurrency, work.bodies(self.model, concurrency, -1)[:concurrency])
        bodies = (work.bodies(self.model, concurrency, run) for run in range(work.runs))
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

    async def _post(self, route: str, body: Any) -> Reads:
        json, form = (body, None) if isinstance(body, dict) else (None, body)
        sent = time.perf_counter()
        async with self.session.post(self.url + route, json=json, data=form) as response:
            if response.status != 200:
                raise StartupError(f"{route} answered {response.status}: {await response.text()}")
            return [
                (time.perf_counter() - sent, data) async for data in response.content.iter_any()
            ]


async def measure(
    url: str,
    workload: Workload,
    concurrencies: list[int],
    checkpoint: str | None = None,
    baseline: str | None = None,
) -> dict[str, Any]:
    folder = fetch(checkpoint, None, with_weights=bool(baseline)).folder if checkpoint else None
    async with connected(url) as load:
        rows = [await _row(load, workload, concurrency) for concurrency in concurrencies]
    result = {"model": load.model, "workload": describe(workload)}
    if folder and isinstance(workload, Completions):
        result |= _compare(rows, workload, folder, baseline)
    return result | {"rows": rows}


def describe(workload: Workload) -> dict[str, Any]:
    return {"route": workload.route, **dataclasses.asdict(workload)}


@contextlib.asynccontextmanager
async def connected(url: str) -> AsyncIterator[Load]:
    url, key = url.rstrip("/"), os.environ.get("MSTAR_API_KEY")
    try:
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(total=None),
            headers={"Authorization": f"Bearer {key}"} if key else {},
        ) as session:
            async with session.get(f"{url}/v1/models", raise_for_status=True) as response:
                models = (await response.json())["data"]
            if not models:
                raise StartupError(f"{url} serves no model yet")
            yield Load(session, url, models[0]["id"])
    except aiohttp.ClientError as error:
        raise StartupError(f"cannot measure {url}: {error}") from None


async def _row(load: Load, workload: Workload, concurrency: int) -> dict[str, Any]:
    figures = await load.measure(workload, concurrency)
    name, speed = next(iter(figures.items()))
    log.info("Concurrency %d: %.1f %s", concurrency, speed, name.replace("_", " "))
    if isinstance(workload, Completions) and workload.prefix_tokens:
        without = await load.measure(dataclasses.replace(workload, prefix_tokens=0), concurrency)
        figures["unshared_first_token_ms"] = without["first_token_ms"]
    return {"concurrency": concurrency, **figures}


def _compare(
    rows: list[dict[str, Any]], workload: Completions, folder: Path, baseline: str | None
) -> dict[str, Any]:
    """Adds the floor and the baseline to each row, and returns what the floor was made from."""
    import torch

    from mstar.bench.baseline import Baseline
    from mstar.bench.floor import measure_floor

    floor = measure_floor(folder) if torch.cuda.is_available() else None
    if floor:
        mean_context = workload.prompt_tokens + workload.output_tokens / 2
        for row in rows:
            row["floor_ms"] = round(floor.step_ms(row["concurrency"], mean_context), 3)
            row["share"] = round(row["floor_ms"] / row["between_tokens_ms"], 3)
    if baseline:
        reference = Baseline(folder, workload, batched=baseline == "batched")
        for row in rows:
            row["baseline"] = reference.measure(row["concurrency"])
    return {"floor": dataclasses.asdict(floor)} if floor else {}
