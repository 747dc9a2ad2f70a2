"""Throughput through Dynamo beside the standalone server's, from two servers measured in turn."""

import functools
import statistics

from benchmarks.harness import ROOT, Result, counts, parser_for, serving
from mstar.bench.completions import Completions
from mstar.bench.measure import connected, describe
from mstar.launch import run_main


async def main() -> int:
    parser = parser_for(__doc__)
    parser.add_argument("--config", default="configs/llama.yaml")
    parser.add_argument("--concurrency", type=counts, default=[16])
    parser.add_argument("--output-tokens", type=int, default=64)
    parser.add_argument("--runs", type=int, default=3, help="for each server")
    arguments = parser.parse_args()
    work = Completions(
        prompt_tokens=16, output_tokens=arguments.output_tokens, rounds=2, runs=arguments.runs
    )
    config, weights = arguments.config, arguments.weights
    result = Result("dynamo", arguments, config=config, weights=weights, workload=describe(work))
    # Workers must find a model that lies in this folder.
    serve = functools.partial(serving, config, weights, variables={"PYTHONPATH": str(ROOT)})
    with serve() as plain_url, serve("--frontend", "dynamo") as dynamo_url:
        async with connected(plain_url) as plain, connected(dynamo_url) as dynamo:
            loads = {"Standalone": plain, "Dynamo": dynamo}
            for concurrency in arguments.concurrency:
                speeds: dict[str, list[float]] = {name: [] for name in loads}
                # Run -1 warms up. The order flips with each pair, so that a drift favours neither.
                for run in range(-1, work.runs):
                    for name in sorted(loads, reverse=bool(run % 2)):
                        bodies = work.bodies(loads[name].model, concurrency, run)
                        figures = await loads[name].run(work, concurrency, bodies)
                        speeds[name].append(round(figures["tokens_per_second"], 1))
                standalone = statistics.median(speeds["Standalone"][1:])
                for name, (_, *runs) in speeds.items():
                    rate = statistics.median(runs)
                    figures = {"tokens_per_second": rate, "share": round(rate / standalone, 3)}
                    result.add(
                        {"layout": name, "concurrency": concurrency, **figures, "runs": runs}
                    )
    return 0


if __name__ == "__main__":
    raise SystemExit(run_main(main))
