"""V-JEPA 2's encoder and V-JEPA 2-AC's rollouts and plans, over /generate/ws in msgpack."""

import argparse
import json
import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from websockets.sync.client import connect

from benchmarks.harness import Result, parser_for, serving
from mstar.errors import StartupError
from mstar.graph import Checkpoint
from mstar.heap import keep_freed_memory
from mstar.launch import run_main
from mstar.media.raw import frames_file, picture_file
from mstar.registry import find_family

FRAMES, HORIZON, RUNS = 64, 16, 3
_STEERING = np.random.default_rng(0).uniform(-0.05, 0.05, (2, HORIZON, 7)).tolist()
_ROLLOUT = {"actions": _STEERING[0], "states": _STEERING[1], "rollout_horizon": HORIZON}
# As the baselines give them.
_HALF = {"latent_dtype": "float16"}


@dataclass(frozen=True)
class Work:
    name: str
    options: dict[str, Any]
    concurrencies: tuple[int, ...] = (1, 8)
    # The requests of one client in one run.
    rounds: int = 5
    output: str = "tensor"


WORKS = {
    "vjepa2": [
        Work("Encoder, float16", {"skip_predictor": True} | _HALF),
        Work("Encoder, float16, long runs", {"skip_predictor": True} | _HALF, (8,), rounds=15),
        Work("Encoder, float32", {"skip_predictor": True}, rounds=3),
        Work("Encoder, pooled", {"skip_predictor": True, "pooling": "mean"}, rounds=3),
    ],
    "vjepa2_ac": [
        Work("Rollout, streamed", _ROLLOUT | _HALF | {"stream_rollout": True}),
        Work("Plan", {"mpc": True, "states": _STEERING[1][:1]}, (1,), 1, "action"),
    ],
}


def frames_for(model: str, side: int, seed: int) -> np.ndarray:
    shape = (FRAMES if model == "vjepa2" else 1, side, side, 3)
    return np.random.default_rng(seed).integers(256, size=shape, dtype=np.uint8)


def run_client(
    url: str, model: str, side: int, work: Work, seed: int, start: Any
) -> list[list[tuple[float, float]]]:
    """Per run, when each request was sent and when its last latents were in an array."""
    frames = frames_for(model, side, seed)
    files = [frames_file(frames)] + [picture_file(frames[0, ::-1])] * ("mpc" in work.options)
    fields = {"model_kwargs": work.options, "output_modalities": work.output}
    message = msgspec.msgpack.encode(fields | {"files": [{"data": file} for file in files]})
    address = url.replace("http", "ws", 1) + "/generate/ws"

    def ask() -> list[np.ndarray]:
        socket.send(message)
        arrays = []
        while "finish" not in (reply := msgspec.msgpack.decode(socket.recv())):
            if "error" in reply:
                raise StartupError(f"{work.name}: {reply['error']}")
            if reply["data"]:
                flat = np.frombuffer(reply["data"], reply["metadata"]["dtype"])
                arrays.append(flat.reshape(reply["metadata"]["shape"]))
        return arrays

    def timed() -> tuple[float, float]:
        sent = time.monotonic()
        ask()
        return sent, time.monotonic()

    keep_freed_memory()
    try:
        with connect(address, max_size=None, compression=None, proxy=None) as socket:
            if not (arrays := ask()) or not all(np.isfinite(array).all() for array in arrays):
                raise StartupError(f"{work.name}: the reply is empty or not finite")
            runs = []
            for _ in range(RUNS):
                start.wait()
                runs.append([timed() for _ in range(work.rounds)])
            return runs
    except BaseException:
        start.abort()
        raise


def measure(url: str, model: str, side: int, work: Work, concurrency: int) -> dict[str, Any]:
    """Each client is a process, as one could not copy the others' megabytes in time."""
    context = multiprocessing.get_context("forkserver")
    with context.Manager() as manager, ProcessPoolExecutor(concurrency, context) as pool:
        start = manager.Barrier(concurrency)
        jobs = [
            pool.submit(run_client, url, model, side, work, seed, start)
            for seed in range(concurrency)
        ]
        errors = [error for job in jobs if isinstance(error := job.exception(), StartupError)]
        if errors:
            raise errors[0]
        # [run, client, request, sent or done]
        times = np.array([job.result() for job in jobs]).swapaxes(0, 1)
    return {
        "work": work.name,
        "concurrency": concurrency,
        "requests_per_second": statistics.median(run[..., 0].size / np.ptp(run) for run in times),
        "reply_ms": 1000 * float(np.median(times[..., 1] - times[..., 0])),
    }


def sizes_of(model: str, tiny: bool) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        find_family(model).write_configs(Checkpoint(Path(folder)), tiny)
        return json.loads(Path(folder, "config.json").read_text())


def add_baselines(result: Result, model: str, sizes: dict[str, Any]) -> None:
    """Beside each row but the plan's: the best batch of no more requests than were open."""
    from benchmarks.baselines.world_models import Encoding, Recomputing

    frames = frames_for(model, sizes["crop_size"], 0)
    baseline = (
        Encoding(sizes, frames) if model == "vjepa2" else Recomputing(sizes, frames, _STEERING)
    )
    names = {work.name for work in WORKS[model] if "mpc" not in work.options}
    rows = [row for row in result.rows if row["work"] in names]
    best: dict[str, Any] = {"requests_per_second": 0}
    for concurrency in sorted({row["concurrency"] for row in rows}):
        best = max(best, baseline.best(concurrency), key=lambda b: b["requests_per_second"])
        for row in (row for row in rows if row["concurrency"] == concurrency):
            row["baseline"] = best
            row["speedup"] = row["requests_per_second"] / best["requests_per_second"]
    result.save()


def serve_and_measure(result: Result, model: str, arguments: argparse.Namespace) -> None:
    tiny = arguments.weights == "tiny"
    sizes = sizes_of(model, tiny)
    with serving(f"configs/{model}.yaml", arguments.weights or "random") as url:
        for work in WORKS[model]:
            if "mpc" in work.options and not arguments.plan:
                continue
            if tiny and "mpc" in work.options:
                work.options["mpc"] = {"samples": 10, "rounds": 2}
            for concurrency in work.concurrencies:
                clients = min(concurrency, 2) if tiny else concurrency
                result.add(measure(url, model, sizes["crop_size"], work, clients))
    if not arguments.no_baseline:
        add_baselines(result, model, sizes)


async def main() -> int:
    parser = parser_for(__doc__)
    parser.add_argument("model", choices=WORKS)
    parser.add_argument("--plan", action="store_true", help="also time V-JEPA 2-AC's search")
    parser.add_argument("--no-baseline", action="store_true")
    arguments = parser.parse_args()
    # Clients then start with this module loaded.
    multiprocessing.set_forkserver_preload(["benchmarks.vjepa"])
    model, weights = arguments.model, arguments.weights or "random"
    result = Result(model.replace("_", "-"), arguments, model=model, weights=weights)
    serve_and_measure(result, model, arguments)
    return 0


if __name__ == "__main__":
    raise SystemExit(run_main(main))
