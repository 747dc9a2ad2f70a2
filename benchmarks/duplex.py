"""Live calls with Nemotron VoiceChat, each on its own 80 ms clock: how many frames are on time."""

import asyncio
import math
import tempfile
import time
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from websockets.asyncio.client import ClientConnection, connect

from benchmarks.harness import Result, counts, parser_for, serving
from mstar.bench.report import gpu_name
from mstar.engine.download import resolve_weights
from mstar.errors import StartupError
from mstar.graph import PagedCache
from mstar.launch import run_main
from mstar.model.nemotron_duplex.config import FRAME_SAMPLES, FRAME_SECONDS, INPUT_RATE
from mstar.model.nemotron_duplex.model import DuplexSettings, NemotronDuplex

# The tokenizer that goes with random weights has a token for each character.
INSTRUCTIONS = "You are a helpful voice assistant. Keep answers short."
# Calls join this many frames apart, and a share of one more, which spreads their clocks evenly.
_FRAMES_BETWEEN_CALLS = 2


async def speak(socket: ClientConnection, name: str, due: np.ndarray) -> None:
    async def send(**fields: Any) -> None:
        await socket.send(msgspec.msgpack.encode({"request_id": name, **fields}))

    sound = np.random.default_rng(int(name)).integers(-3000, 3000, (len(due), FRAME_SAMPLES), "i2")
    await asyncio.sleep(due[0] - FRAME_SECONDS - time.perf_counter())
    await send(text=INSTRUCTIONS, output_modalities="audio,text")
    for moment, samples in zip(due, sound, strict=True):
        await asyncio.sleep(moment - time.perf_counter())
        files = [{"data": samples.tobytes()}]
        await send(append={"files": files, "model_kwargs": {"sample_rate": INPUT_RATE}})
    await send(end_input=True)


async def listen(socket: ClientConnection) -> list[float]:
    """When each frame of sound arrived."""
    arrivals = []
    while not (reply := msgspec.msgpack.decode(await socket.recv(decode=False))).get("finish"):
        if "error" in reply:
            raise StartupError(f"a call failed: {reply['error']}")
        if reply["modality"] == "audio" and reply["data"]:
            frames = len(reply["data"]) / 2 / reply["metadata"]["sample_rate"] / FRAME_SECONDS
            arrivals += [time.perf_counter()] * round(frames)
    return arrivals


async def hold_call(url: str, name: str, due: np.ndarray) -> np.ndarray:
    """Each frame's delay, from when it was due to be sent: a late client counts against us."""
    async with connect(url, compression=None, proxy=None) as socket:
        _, arrivals = await asyncio.gather(speak(socket, name, due), listen(socket))
    if len(arrivals) != len(due):
        raise StartupError(f"a call sent {len(due)} frames and got {len(arrivals)}")
    return np.array(arrivals) - due


async def measure(url: str, calls: int, frames: int) -> dict[str, Any]:
    address = url.replace("http", "ws", 1) + "/generate/ws"
    starts = np.arange(calls) * (_FRAMES_BETWEEN_CALLS + 1 / calls)
    due = time.perf_counter() + 0.5 + (starts[:, None] + np.arange(frames)) * FRAME_SECONDS
    held = (hold_call(address, str(number), moments) for number, moments in enumerate(due))
    delays = 1e3 * np.stack(await asyncio.gather(*held))
    return {
        "concurrency": calls,
        "on_time": float(np.mean(delays <= 1e3 * FRAME_SECONDS)),
        "frame_ms": float(np.median(delays)),
        "frame_p99_ms": float(np.percentile(delays, 99)),
        "frame_max_ms": float(delays.max()),
        "first_audio_ms": float(np.median(delays[:, 0])),
        "frames": delays.size,
    }


def floor_bytes(weights: str, calls: int, frames: int) -> float:
    """What a frame of each call must move: the weights once, the states twice, the caches."""
    import torch

    from mstar.layers import Embedding, Weights

    with tempfile.TemporaryDirectory() as scratch:
        checkpoint = resolve_weights(NemotronDuplex, weights, Path(scratch, "model"), None, False)
        model = NemotronDuplex(checkpoint, DuplexSettings())
        shapes = Weights(checkpoint, torch.device("meta"), torch.bfloat16)
        with shapes.as_default():
            nodes = [node.build(shapes) for node in model.nodes.values()]
    parts = [part for node in nodes for part in node.modules() if not isinstance(part, Embedding)]
    total: float = sum(p.nbytes for part in parts for p in part.parameters(recurse=False))
    for name, resource in model.resources.items():
        if isinstance(resource, PagedCache):
            total += (
                calls * frames / 2 * resource.layers * 4 * resource.kv_heads * resource.head_dim
            )
        elif shape := getattr(resource, "shape", None):
            # The encoder writes only the newest of its keys.
            total += calls * 4 * math.prod(shape) * (1 if name == "encoder_kv" else 2)
    return total


async def main() -> int:
    parser = parser_for(__doc__)
    flag = parser.add_argument
    flag("--calls", type=counts, default=[1, 48], help="how many at once (default: 1,48)")
    flag("--seconds", type=float, default=30, help="of each call; a lone one takes 5 at most")
    flag("--config", default="configs/nemotron_duplex.yaml")
    flag("--no-baseline", action="store_true", help="leave out the floor")
    arguments = parser.parse_args()
    weights, frames = arguments.weights or "random", round(arguments.seconds / FRAME_SECONDS)
    workload = {"seconds": arguments.seconds, "prompt_tokens": len(INSTRUCTIONS) + 2}
    result = Result(
        "duplex", arguments, model="nemotron_duplex", weights=weights, workload=workload
    )
    with serving(arguments.config, weights) as url:
        await measure(url, 2, 4)
        for calls in arguments.calls:
            result.add(await measure(url, calls, frames if calls > 1 else min(frames, 62)))
    if not arguments.no_baseline and gpu_name():
        from mstar.bench.floor import copy_bandwidth

        bandwidth = result.content["copy_bytes_per_second"] = copy_bandwidth()
        for row in result.rows:
            calls = row["concurrency"]
            row["floor_ms"] = 1e3 * floor_bytes(weights, calls, row["frames"] // calls) / bandwidth
        result.save()
    return 0


if __name__ == "__main__":
    raise SystemExit(run_main(main))
