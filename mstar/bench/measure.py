"""One benchmark from end to end: the server first, then the floor and the baseline."""

import contextlib
import dataclasses
import logging
import os
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import aiohttp

from mstar.bench.completions import Completions
from mstar.bench.load import Load
from mstar.bench.speech import Speech
from mstar.bench.transcription import Transcription
from mstar.bench.workload import Workload
from mstar.engine.download import fetch
from mstar.errors import StartupError

log = logging.getLogger(__name__)

WORKLOADS: dict[str, type[Workload]] = {
    "completions": Completions,
    "speech": Speech,
    "transcription": Transcription,
}


async def measure(
    url: str,
    workload: Workload,
    concurrencies: list[int],
    checkpoint: str | None = None,
    baseline: str | None = None,
    adapters: bool = False,
) -> dict[str, Any]:
    folder = fetch(checkpoint, None, with_weights=bool(baseline)).folder if checkpoint else None
    async with connected(url, adapters) as load:
        rows = [await _row(load, workload, concurrency) for concurrency in concurrencies]
    result: dict[str, Any] = {"model": load.model, "workload": describe(workload)}
    if adapters:
        result["adapters"] = len(load.adapters)
    if folder and isinstance(workload, Completions):
        result |= _compare(rows, workload, folder, baseline)
    return result | {"rows": rows}


def describe(workload: Workload) -> dict[str, Any]:
    return {"route": workload.route, **dataclasses.asdict(workload)}


@contextlib.asynccontextmanager
async def connected(url: str, adapters: bool = False) -> AsyncIterator[Load]:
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
            names = tuple(model["id"] for model in models if adapters and model.get("parent"))
            if adapters and not names:
                raise StartupError(f"{url} serves no LoRA adapters")
            yield Load(session, url, models[0]["id"], names)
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
