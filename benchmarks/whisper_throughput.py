"""Whisper's throughput as one worker, and as two workers under MPS, with random weights."""

from benchmarks.harness import Result, parser_for, serving
from mstar.bench.measure import describe, measure
from mstar.bench.transcription import Transcription
from mstar.launch import run_main

LAYOUTS = {"colocated": "configs/whisper.yaml", "split": "configs/whisper_split.yaml"}


async def main() -> int:
    parser = parser_for(__doc__)
    parser.add_argument("--concurrency", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=3, help="clips per client in each run")
    arguments = parser.parse_args()
    weights, work = arguments.weights or "random", Transcription(rounds=arguments.rounds, runs=3)
    result = Result(
        "whisper-split", arguments, model="whisper", weights=weights, workload=describe(work)
    )
    for layout, config in LAYOUTS.items():
        with serving(config, weights) as url:
            [row] = (await measure(url, work, [arguments.concurrency]))["rows"]
        result.add({"layout": layout} | row)
    return 0


if __name__ == "__main__":
    raise SystemExit(run_main(main))
