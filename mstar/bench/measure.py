"""One benchmark from end to end: the server first, then the floor and the baseline."""

import dataclasses
import logging
import os
from typing import Any

import aiohttp

from mstar.bench.load import Load
from mstar.bench.workload import Workload
from mstar.checkpoints import fetch
from mstar.errors import StartupError

log = logging.getLogger(__name__)


async def measure(
    url: str,
    workload: Workload,
    concurrencies: list[int],
    checkpoint: str | None,
    baseline: str | None,
) -> dict[str, Any]:
    folder = fetch(checkpoint, None, with_weights=bool(baseline)).folder if checkpoint else None
    try:
        model, rows = await _measure_server(url.rstrip("/"), workload, concurrencies)
    except aiohttp.ClientError as error:
        raise StartupError(f"cannot measure {url}: {error}") from None
    result = {"model": model, "workload": dataclasses.asdict(workload)}
    if folder is None:
        return result | {"rows": rows}

    import torch

    from mstar.bench.baseline import Baseline
    from mstar.bench.floor import measure_floor

    if torch.cuda.is_available():
        floor = measure_floor(folder)
        result["floor"] = dataclasses.asdict(floor)
        mean_context = workload.prompt_tokens + workload.output_tokens / 2
        for row in rows:
            row["floor_ms"] = round(floor.step_ms(row["concurrency"], mean_context), 3)
            row["share"] = round(row["floor_ms"] / row["between_tokens_ms"], 3)
    if baseline:
        reference = Baseline(folder, workload, batched=baseline == "batched")
        for row in rows:
            row["baseline"] = reference.measure(row["concurrency"])
    return result | {"rows": rows}


async def _measure_server(
    url: str, workload: Workload, concurrencies: list[int]
) -> tuple[str, list[dict[str, Any]]]:
    key = os.environ.get("MSTAR_API_KEY")
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(total=None),
        headers={"Authorization": f"Bearer {key}"} if key else {},
    ) as session:
        async with session.get(f"{url}/v1/models", raise_for_status=True) as response:
            models = (await response.json())["data"]
        if not models:
            raise StartupError(f"{url} serves no model yet")
        load, rows = Load(session, url, models[0]["id"], workload), []
        for concurrency in concurrencies:
            figures = await load.measure(concurrency)
            log.info("Concurrency %d: %.0f tokens/s", concurrency, figures["tokens_per_second"])
            if workload.prefix_tokens:
                unshared = dataclasses.replace(workload, prefix_tokens=0)
                without = await Load(session, url, models[0]["id"], unshared).measure(concurrency)
                figures["unshared_first_token_ms"] = without["first_token_ms"]
            rows.append({"concurrency": concurrency, **figures})
    return models[0]["id"], rows
