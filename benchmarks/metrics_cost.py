"""The throughput that metrics cost, or logs and traces, from two servers measured in turn."""

import asyncio
import contextlib
import statistics
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor

from aiohttp import web

from benchmarks.harness import Result, parser_for, serving
from mstar.bench.completions import Completions
from mstar.bench.load import Load
from mstar.bench.measure import connected, describe
from mstar.errors import StartupError
from mstar.launch import bind, run_main

SCRAPE_SECONDS = 1


async def scrape(load: Load) -> None:
    while True:
        async with load.session.get(f"{load.url}/metrics", raise_for_status=True) as response:
            await response.read()
        await asyncio.sleep(SCRAPE_SECONDS)


@contextlib.asynccontextmanager
async def collecting(requests: list[int]) -> AsyncIterator[dict[str, str]]:
    """The variables for a collector on loopback, which adds each batch's requests to the list."""

    async def take(http: web.BaseRequest) -> web.Response:
        requests.append((await http.content.read()).count(b"mstar.request"))
        return web.Response()

    await (runner := web.ServerRunner(web.Server(take))).setup()
    await web.SockSite(runner, listener := bind("127.0.0.1", 0)).start()
    try:
        yield {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{listener.getsockname()[1]}"}
    finally:
        await runner.cleanup()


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
    parser.add_argument("--traces", action="store_true", help="JSON logs and spans, not metrics")
    arguments = parser.parse_args()
    work = Completions(
        prompt_tokens=384, output_tokens=arguments.output_tokens, rounds=2, runs=arguments.runs
    )
    server = (arguments.config, arguments.weights)
    subject = "traces" if arguments.traces else "metrics"
    result = Result(
        f"{subject}-cost", arguments, config=server[0], weights=server[1], workload=describe(work)
    )
    speeds: dict[bool, list[float]] = {False: [], True: []}
    traced: list[int] = []
    async with contextlib.AsyncExitStack() as stack:
        servers = contextlib.ExitStack()
        if arguments.traces:
            variables = await stack.enter_async_context(collecting(traced))
            off = serving(*server, "--log-level=WARNING")
            on = serving(*server, "--log-format=json", variables=variables)
        else:
            off, on = serving(*server), serving(*server, "--enable-metrics")
        # In a thread, so that the collector can take the last spans meanwhile.
        stack.push_async_callback(asyncio.to_thread, servers.close)
        with ThreadPoolExecutor() as starting:
            urls = list(starting.map(servers.enter_context, (off, on)))
        plain, metered = [await stack.enter_async_context(connected(url)) for url in urls]
        # Run -1 warms up. The order flips with each pair, so that a drift favours neither.
        for run in range(-1, work.runs):
            for is_on in (False, True) if run % 2 else (True, False):
                load, scraped = metered if is_on else plain, is_on and not arguments.traces
                speeds[is_on].append(await speed(load, work, arguments.concurrency, run, scraped))
    sent = (work.runs + 1) * work.rounds * arguments.concurrency
    if arguments.traces and sum(traced) != sent:
        raise StartupError(f"the collector got the spans of {sum(traced)} of {sent} requests")
    without, with_it = speeds[False][1:], speeds[True][1:]
    costs = [1 - on / off for off, on in zip(without, with_it, strict=True)]
    result.add(
        {
            "concurrency": arguments.concurrency,
            "tokens_per_second": statistics.median(without),
            f"with_{subject}": statistics.median(with_it),
            "cost": round(statistics.median(costs), 4),
            "spread": round(max(costs) - min(costs), 4),
            "runs": {"without": without, "with": with_it},
        }
    )
    return 0


if __name__ == "__main__":
    raise SystemExit(run_main(main))
