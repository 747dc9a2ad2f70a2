"""The throughput that --enable-metrics costs, from two servers that are measured in turn."""

import asyncio
import contextlib
import statistics

from benchmarks.harness import Result, parser_for, serving
from mstar.bench.completions import Completions
from mstar.bench.load import Load
from mstar.bench.measure import connected, describe
from mstar.launch import run_main

SCRAPE_SECONDS = 1


async def scrape(load: Load) -> None:
    while True:
        async with load.session.get(f"{load.url}/metrics", raise_for_status=True) as response:
            await response.read()
        await asyncio.sleep(SCRAPE_SECONDS)


async def speed(load: Load, work: Completions, concurrency: int, run: int, scraped: bool) -> float:
    bodies = work.bodies(load.model, concurrency, run)
    scraper = asyncio.create_task(scrape(load) if scraped else asyncio.sleep(0))
    figures = await load.run(work, concurrency, bodies)
    scraper.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await scraper
    return round(figures["tokens_per_second"], 1)


async def main() -> int:
    parser = parser_for(__doc__)
    parser.add_argument("--config", default="benchmarks/llama-3b.yaml", help="two must fit the GPU")
    parser.add_argument("--concurrency", type=int, default=64)
    parser.add_argument("--output-tokens", type=int, default=256)
    parser.add_argument("--runs", type=int, default=6, help="for each server")
    arguments = parser.parse_args()
    work = Completions(
        prompt_tokens=384, output_tokens=arguments.output_tokens, rounds=2, runs=arguments.runs
    )
    server = (arguments.config, arguments.weights)
    result = Result(
        "metrics-cost", arguments, config=server[0], weights=server[1], workload=describe(work)
    )
    speeds: dict[bool, list[float]] = {False: [], True: []}
    with serving(*server) as plain_url, serving(*server, "--enable-metrics") as metered_url:
        async with connected(plain_url) as plain, connected(metered_url) as metered:
            # Run -1 warms up. The order flips with each pair, so that a drift favours neither.
            for run in range(-1, work.runs):
                for on in (False, True) if run % 2 else (True, False):
                    load = metered if on else plain
                    speeds[on].append(await speed(load, work, arguments.concurrency, run, on))
    without, with_metrics = speeds[False][1:], speeds[True][1:]
    costs = [1 - on / off for off, on in zip(without, with_metrics, strict=True)]
    result.add(
        {
            "concurrency": arguments.concurrency,
            "tokens_per_second": statistics.median(without),
            "with_metrics": statistics.median(with_metrics),
            "cost": round(statistics.median(costs), 4),
            "spread": round(max(costs) - min(costs), 4),
            "runs": {"without": without, "with": with_metrics},
        }
    )
    return 0


if __name__ == "__main__":
    raise SystemExit(run_main(main))
