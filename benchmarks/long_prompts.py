"""The gaps between the tokens of running streams, while long prompts keep arriving."""

import asyncio
import itertools

from benchmarks.harness import Result, parser_for, serving
from mstar.bench.completions import Completions
from mstar.bench.load import Load
from mstar.bench.measure import connected, describe
from mstar.launch import run_main

# With two open, one is always being read.
LONG_PROMPTS_OPEN = 2


async def keep_sending(load: Load, work: Completions, enough: asyncio.Event) -> int:
    """Returns how many prompts were read."""
    runs = itertools.count()

    async def client() -> None:
        while not enough.is_set():
            await load.run(work, 1, work.bodies(load.model, 1, next(runs)))

    await asyncio.gather(*(client() for _ in range(LONG_PROMPTS_OPEN)))
    return next(runs)


async def main() -> int:
    parser = parser_for(__doc__)
    flag = parser.add_argument
    flag("--config", default="benchmarks/llama-3b.yaml")
    flag("--concurrency", type=int, default=16, help="of the running streams")
    flag("--prompt-tokens", type=int, default=8192, help="of the long prompts")
    flag("--output-tokens", type=int, default=128, help="of the running streams")
    arguments = parser.parse_args()
    streams = Completions(output_tokens=arguments.output_tokens, rounds=1, runs=3)
    long = Completions(prompt_tokens=arguments.prompt_tokens, output_tokens=2, rounds=1, runs=1)
    server = (arguments.config, arguments.weights)
    result = Result(
        "long-prompts", arguments, config=server[0], weights=server[1], workload=describe(streams)
    )
    with serving(*server) as url:
        async with connected(url) as load:
            sending = asyncio.create_task(keep_sending(load, long, enough := asyncio.Event()))
            row = await load.measure(streams, arguments.concurrency)
            enough.set()
            row |= {"slow_gap_ms": row["between_tokens_p99_ms"], "long_prompts": await sending}
    result.add({"concurrency": arguments.concurrency} | row)
    return 0


if __name__ == "__main__":
    raise SystemExit(run_main(main))
