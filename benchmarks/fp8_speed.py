"""Decoding with quantized weights, beside the same model in bfloat16."""

from benchmarks.harness import Result, counts, parser_for, serving
from mstar.bench.completions import Completions
from mstar.bench.measure import describe, measure
from mstar.launch import run_main

CONFIGS = {
    "bfloat16": "benchmarks/llama-3b.yaml",
    "FP8": "benchmarks/llama-3b-fp8.yaml",
    "Block FP8": "benchmarks/llama-3b-block-fp8.yaml",
    "4-bit": "benchmarks/llama-3b-int4.yaml",
}


async def main() -> int:
    parser = parser_for(__doc__)
    parser.add_argument("--concurrency", type=counts, default="1,16")
    parser.add_argument("--output-tokens", type=int, default=256)
    arguments = parser.parse_args()
    work = Completions(prompt_tokens=384, output_tokens=arguments.output_tokens, rounds=2, runs=3)
    result = Result("fp8", arguments, weights=arguments.weights, workload=describe(work))
    unrounded: dict[int, float] = {}
    for name, config in CONFIGS.items():
        with serving(config, arguments.weights) as url:
            rows = (await measure(url, work, arguments.concurrency))["rows"]
        for row in rows:
            speed = row["tokens_per_second"]
            gain = speed / unrounded.setdefault(row["concurrency"], speed)
            result.add({"precision": name} | row | {"gain": round(gain, 3)})
    return 0


if __name__ == "__main__":
    raise SystemExit(run_main(main))
