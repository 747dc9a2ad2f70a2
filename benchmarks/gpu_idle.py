"""The share of the time in which the GPU runs no kernel, under a steady load."""

import asyncio
import dataclasses
import itertools
import statistics
import time

import torch

from benchmarks.harness import Result, parser_for, serving
from mstar.bench.completions import Completions
from mstar.bench.load import Load
from mstar.bench.measure import connected, describe
from mstar.bench.workload import Figures, medians
from mstar.launch import run_main

READING_SECONDS = 0.1
# The driver reports on its latest period, which may be this long.
PERIOD_SECONDS = 1


async def measure(load: Load, work: Completions, concurrency: int, seconds: float) -> list[Figures]:
    """The runs follow each other under one load, which never pauses."""
    requests, replies, enough = itertools.count(), 0, False
    first_replies = asyncio.Semaphore(0)

    async def ask(tokens: int) -> None:
        asked = dataclasses.replace(work, output_tokens=tokens)
        await load.run(asked, 1, asked.bodies(load.model, 1, next(requests)))

    async def client(number: int) -> None:
        nonlocal replies
        # First replies differ in length, so that later ones do not all end together.
        await ask(max(2, work.output_tokens * (number + 1) // concurrency))
        first_replies.release()
        while not enough:
            await ask(work.output_tokens)
            replies += 1

    async def run() -> Figures:
        busy, before, started = [], replies, time.perf_counter()
        while (elapsed := time.perf_counter() - started) < seconds:
            await asyncio.sleep(READING_SECONDS)
            busy.append(await asyncio.to_thread(busy_share))
        speed = (replies - before) * work.output_tokens / elapsed
        return {"tokens_per_second": speed, "idle": 1 - statistics.mean(busy)}

    async with asyncio.TaskGroup() as clients:
        for number in range(concurrency):
            clients.create_task(client(number))
        for _ in range(concurrency):
            await first_replies.acquire()
        await asyncio.sleep(PERIOD_SECONDS)
        runs = [await run() for _ in range(work.runs)]
        enough = True
    return runs


def busy_share() -> float:
    return torch.cuda.utilization(0) / 100


async def main() -> int:
    parser = parser_for(__doc__)
    flag = parser.add_argument
    flag("--config", default="benchmarks/llama-3b.yaml")
    flag("--concurrency", type=int, default=64)
    flag("--seconds", type=float, default=4, help="of each run")
    arguments = parser.parse_args()
    work = Completions(prompt_tokens=384, output_tokens=256, rounds=1, runs=3)
    server = (arguments.config, arguments.weights)
    result = Result(
        "gpu-idle", arguments, config=server[0], weights=server[1], workload=describe(work)
    )
    if not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU")
    with serving(*server) as url:
        async with connected(url) as load:
            runs = await measure(load, work, arguments.concurrency, arguments.seconds)
    result.add({"concurrency": arguments.concurrency, **medians(runs), "runs": runs})
    return 0


if __name__ == "__main__":
    raise SystemExit(run_main(main))
