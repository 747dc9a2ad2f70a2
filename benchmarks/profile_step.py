"""Where the GPU's time goes in a decode step, kernel by kernel, with no server in the way.

python benchmarks/profile_step.py benchmarks/llama-3b.yaml 1 16 64
"""

import collections
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile

from mstar.config.schema import load_config
from mstar.deployment import Deployment
from mstar.engine.download import resolve_weights
from mstar.graph import Sampling, TextModel, TextOptions
from mstar.registry import find_family
from mstar.scheduler.dataflow import Dataflow
from mstar.scheduler.scheduler import Scheduler
from mstar.transport import messages as wire
from mstar.worker.loader import Loaded, load_rank

CONTEXT, STEPS = 432, 40


def call(result: int, tokens: list[int], sampling: Sampling, loop: wire.Loop | None) -> wire.Call:
    use = wire.SegmentUse(1, "kv_cache", len(tokens), True, True, len(tokens), None)
    return wire.Call(
        result=result, node="LLM", forward=None, seed=result, segments=[use], inputs={}, refs={},
        tokens=tokens, sampling=sampling, loop=loop,
    )  # fmt: skip


def report(loaded: Loaded, sampling: Sampling, rows: int) -> None:
    dataflow = Dataflow(0, loaded.pools, lambda *_: None)
    scheduler, runner = Scheduler(dataflow, loaded.limits, loaded.max_batch_tokens), loaded.runner
    for request in range(rows):
        prompt = torch.randint(100, 500, [CONTEXT]).tolist()
        first = 2 * request + 2
        calls = [call(first, prompt, sampling, None)]
        calls.append(call(first + 1, [-first], sampling, wire.Loop(None, None)))
        dataflow.handle(wire.Submit(request, [*calls]))

    def run(steps: int) -> float:
        running, started = None, time.perf_counter()
        for step in range(steps + 1):
            plan = scheduler.schedule() if step < steps else None
            launched = runner.launch(plan) if plan else None
            if running:
                scheduler.update_from_output(runner.collect(running))
            running = launched
        return (time.perf_counter() - started) / steps

    run(STEPS)
    print(f"\n{rows} rows: {1e3 * run(2 * STEPS):.3f} ms a step")
    with profile(activities=[ProfilerActivity.CUDA]) as profiled:
        run(STEPS)
    totals = collections.Counter({e.key: e.device_time_total for e in profiled.key_averages()})
    for name, microseconds in totals.most_common(14):
        print(f"{microseconds / STEPS:9.1f} us  {name[:70]}")
    for request in range(rows):
        dataflow.cancel(request)


@torch.inference_mode()
def main() -> None:
    config = load_config(sys.argv[1])
    with tempfile.TemporaryDirectory() as folder:
        family = find_family(config.model)
        checkpoint = resolve_weights(family, config.weights, Path(folder, "model"), None)
        deployment = Deployment(config, checkpoint)
        if not isinstance(deployment.model, TextModel):
            sys.exit("the config must be a text model's")
        sampling = deployment.model.sampling(TextOptions(ignore_eos=True))
        loaded = load_rank(deployment, 0, Path(folder), print)
    for rows in sys.argv[2:]:
        report(loaded, sampling, int(rows))


if __name__ == "__main__":
    main()
