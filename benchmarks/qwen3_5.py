"""Qwen3.5-0.8B's cold and warm start, and its decoding beside the floor and transformers."""

import dataclasses
import math
import tempfile
import time
from pathlib import Path

from benchmarks.harness import Result, counts, parser_for, serving
from benchmarks.start_times import CACHES
from mstar.bench.completions import Completions
from mstar.bench.measure import connected, describe
from mstar.bench.report import gpu_name
from mstar.engine.download import resolve_weights
from mstar.graph import Checkpoint
from mstar.launch import run_main
from mstar.model.qwen3_5.config import Qwen35Config, TextConfig
from mstar.model.qwen3_5.model import Qwen35

CONFIG = "configs/qwen3_5.yaml"
# FlashInfer's is left alone, as the targets are for when its kernels are built.
EMPTIED_CACHES = [name for name in CACHES if name != "FLASHINFER_WORKSPACE_BASE"]


async def run_server(
    result: Result, weights: str, work: Completions, concurrencies: list[int], cold: bool
) -> None:
    starts = {}
    with tempfile.TemporaryDirectory() as folder:
        caches = {name: f"{folder}/{name.lower()}" for name in EMPTIED_CACHES if cold}
        for start in ("cold_seconds", "warm_seconds") if cold else ("start_seconds",):
            launched = time.perf_counter()
            with serving(CONFIG, weights, variables=caches) as url:
                async with connected(url) as load:
                    # Whatever is compiled at the first request belongs to the start.
                    await load.run(work, 1, work.bodies(load.model, 1, -2)[:1])
                    starts[start] = round(time.perf_counter() - launched, 1)
                    print(start, starts[start], flush=True)
                    for size in concurrencies if start != "cold_seconds" else ():
                        result.add({"concurrency": size} | await load.measure(work, size) | starts)


def add_floor(result: Result, work: Completions, folder: Path, text: TextConfig) -> None:
    from mstar.bench.floor import measure_floor

    floor = measure_floor(folder)
    kv_bytes = floor.kv_bytes_per_token // text.num_hidden_layers
    kv_bytes *= text.layer_types.count("full_attention")
    floor = dataclasses.replace(floor, kv_bytes_per_token=kv_bytes)
    # Each step reads and writes all of a row's float32 state.
    state_bytes = 2 * 4 * math.prod(text.state().shape)
    result.content["floor"] = dataclasses.asdict(floor) | {"state_bytes_per_row": state_bytes}
    for row in result.rows:
        size = row["concurrency"]
        least = floor.step_ms(size, work.prompt_tokens + work.output_tokens / 2)
        least += 1e3 * size * state_bytes / floor.copy_bytes_per_second
        row |= {"floor_ms": round(least, 3), "share": round(least / row["between_tokens_ms"], 3)}
    result.save()


def add_baseline(result: Result, work: Completions, folder: Path) -> None:
    from mstar.bench.baseline import Baseline

    once = dataclasses.replace(work, runs=1)
    baseline = Baseline(folder, once, batched=True, compiled=False)
    for row in result.rows:
        row["baseline"] = baseline.measure(row["concurrency"])
        result.save()


async def main() -> int:
    parser = parser_for(__doc__)
    flag = parser.add_argument
    flag("--concurrency", type=counts, default="1,64")
    flag("--prompt-tokens", type=int, default=384)
    flag("--output-tokens", type=int, default=256)
    flag("--no-cold-start", action="store_true", help="start once, with the usual compile caches")
    flag("--no-baseline", action="store_true")
    arguments = parser.parse_args()
    weights = arguments.weights or "random"
    lengths = {"prompt_tokens": arguments.prompt_tokens, "output_tokens": arguments.output_tokens}
    work = Completions(**lengths, rounds=2, runs=3)
    result = Result("qwen3-5", arguments, model="qwen3_5", weights=weights, workload=describe(work))
    await run_server(result, weights, work, arguments.concurrency, not arguments.no_cold_start)
    with tempfile.TemporaryDirectory() as scratch:
        whole = resolve_weights(Qwen35, weights, Path(scratch, "whole"), None, with_weights=False)
        # The floor and the baseline are of the language model alone.
        decoder = Checkpoint(Path(scratch, "decoder"))
        decoder.write("config.json", whole.read("config.json", dict)["text_config"])
        if gpu_name():
            text = whole.config(Qwen35Config).text_config
            add_floor(result, work, decoder.folder, text)
        if not arguments.no_baseline:
            add_baseline(result, work, decoder.folder)
    return 0


if __name__ == "__main__":
    raise SystemExit(run_main(main))
