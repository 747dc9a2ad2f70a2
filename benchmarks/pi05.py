"""Pi0.5 with two cameras, over openpi's socket and /generate, beside the arithmetic floor."""

import asyncio
import contextlib
import io
import itertools
import json
import statistics
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Any

import aiohttp
import numpy as np
from PIL import Image

from benchmarks.harness import Result, counts, parser_for, serving
from mstar.bench.workload import Figures, medians, percentile
from mstar.engine.download import resolve_weights
from mstar.errors import StartupError
from mstar.launch import run_main
from mstar.model.pi05.config import GemmaConfig, Pi05Config
from mstar.model.pi05.model import Pi05
from mstar.server.routes import openpi_codec

CAMERAS, SIDE, STATE = 2, 224, 8
# Random weights have a token for each byte. With this task a prompt has about 60.
TASK = "Pour"
RUNS = 3
# In bfloat16, batching changes the order of sums. Actions are of the order of 1.
MOST_DRIFT = 0.05

# Sends the observation with this number, and gives the reply.
Ask = Callable[[int], Awaitable[Any]]


class Observations:
    """Encoded beforehand, so that the client's work is not timed. The server reuses nothing."""

    def __init__(self, count: int) -> None:
        self.frames: list[bytes] = []
        self.forms: list[list[tuple[str, str | bytes]]] = []
        for seed in range(count):
            random = np.random.default_rng(seed)
            coarse = random.integers(0, 256, (CAMERAS, SIDE // 8, SIDE // 8, 3), np.uint8)
            pictures = [Image.fromarray(camera).resize((SIDE, SIDE)) for camera in coarse]
            state = random.uniform(-1, 1, STATE)
            entries = {
                "observation/exterior_image_1_left": np.asarray(pictures[0]),
                "observation/wrist_image_left": np.asarray(pictures[1]),
                "observation/joint_position": state[:-1],
                "observation/gripper_position": state[-1:],
            }
            self.frames.append(openpi_codec.encode(entries | {"prompt": TASK, "seed": seed}))
            options = json.dumps({"robot_state": state.tolist(), "seed": seed})
            files = [("files", _jpeg(picture)) for picture in pictures]
            self.forms.append([("text", TASK), ("model_kwargs", options), *files])


def _jpeg(picture: Image.Image) -> bytes:
    picture.save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue()


class Robots:
    def __init__(self, session: aiohttp.ClientSession, url: str, count: int) -> None:
        self._session, self._url, self._seen = session, url, Observations(count)

    @contextlib.asynccontextmanager
    async def over_openpi(self, count: int) -> AsyncIterator[list[Ask]]:
        async def connect() -> Ask:
            socket = await sockets.enter_async_context(self._session.ws_connect(self._url))
            await socket.receive_bytes()

            async def ask(number: int) -> np.ndarray:
                await socket.send_bytes(self._seen.frames[number % len(self._seen.frames)])
                if not isinstance(reply := (await socket.receive()).data, bytes):
                    raise StartupError(f"the server answered {reply}")
                return openpi_codec.decode(reply)["actions"]

            return ask

        async with contextlib.AsyncExitStack() as sockets:
            yield [await connect() for _ in range(count)]

    @contextlib.asynccontextmanager
    async def over_http(self, count: int) -> AsyncIterator[list[Ask]]:
        yield [self.post] * count

    async def post(self, number: int) -> dict[str, Any]:
        form = aiohttp.FormData()
        for name, value in self._seen.forms[number % len(self._seen.forms)]:
            form.add_field(name, value, filename="camera.jpg" if name == "files" else None)
        async with self._session.post(f"{self._url}/generate", data=form) as response:
            reply = json.loads(await response.read())
        if reply.get("modality") != "action":
            raise StartupError(f"/generate answered {reply}")
        return reply


async def run(robots: list[Ask], rounds: int) -> Figures:
    """Each robot sends its next observation as soon as it has its actions."""
    waits: list[float] = []
    numbers, started = itertools.count(), time.perf_counter()

    async def drive(ask: Ask) -> None:
        for _ in range(rounds):
            sent = time.perf_counter()
            await ask(next(numbers))
            waits.append(1e3 * (time.perf_counter() - sent))

    await asyncio.gather(*map(drive, robots))
    return {
        "chunks_per_second": len(waits) / (time.perf_counter() - started),
        "chunk_ms": statistics.median(waits),
        "slow_chunk_ms": percentile(waits, 0.95),
    }


async def batching_drift(robots: list[Ask]) -> float:
    """A lone robot takes the graphs and split attention, and a crowd the eager prefix."""
    alone = [await ask(number) for number, ask in enumerate(robots)]
    together = await asyncio.gather(*(ask(number) for number, ask in enumerate(robots)))
    return float(np.abs(np.stack(alone) - np.stack(together)).mean())


def stages(config: Pi05Config, prompt_tokens: int) -> list[tuple[float, float]]:
    """For the encoder, the prefix and the flow: a row's operations, and the bytes of weights."""
    vision, horizon, seen = config.vision, config.chunk_size, config.tokens_per_camera

    def stack(
        weights: int, attention_width: int, layers: int, tokens: int, keys: int
    ) -> tuple[float, float]:
        return layers * tokens * (2 * weights + 4 * keys * attention_width), layers * weights * 2

    def gemma(sizes: GemmaConfig) -> tuple[int, int]:
        heads = sizes.num_attention_heads * sizes.head_dim
        per_channel = 2 * heads + 2 * sizes.head_dim + 3 * sizes.intermediate_size
        return sizes.hidden_size * per_channel, heads

    width, layers = vision.hidden_size, config.expert.num_hidden_layers
    siglip = width * (4 * width + 2 * vision.intermediate_size)
    passes = layers * config.num_inference_steps
    return [
        stack(siglip, width, vision.num_hidden_layers, CAMERAS * seen, seen),
        # Little of the last layer is needed.
        stack(*gemma(config.language), layers - 1, prompt_tokens, prompt_tokens),
        stack(*gemma(config.expert), passes, horizon, prompt_tokens + horizon),
    ]


def device_rates() -> tuple[float, float]:
    """Operations a second in a large product, and bytes a second in a large copy."""
    import torch

    on_gpu = torch.cuda.is_available()
    side, device, dtype = (8192, "cuda", torch.bfloat16) if on_gpu else (256, "cpu", torch.float32)
    matrix = torch.randn(side, side, device=device, dtype=dtype)
    source = matrix.repeat(8, 1)
    target = torch.empty_like(source)

    def seconds(work: Callable[[], torch.Tensor], repeats: int = 200) -> float:
        float(work()[0, 0])
        started = time.perf_counter()
        for _ in range(repeats):
            last = work()
        float(last[0, 0])
        return (time.perf_counter() - started) / repeats

    product, copy = seconds(lambda: matrix @ matrix.T), seconds(lambda: target.copy_(source))
    return 2 * side**3 / product, 2 * source.nbytes / copy


def add_floor(result: Result, weights: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        sizes = resolve_weights(Pi05, weights, Path(scratch, "model"), None, with_weights=False)
        config = sizes.read("config.json", Pi05Config)
    work = stages(config, result.content["workload"]["prompt_tokens"])
    operations, bandwidth = device_rates()
    result.content["device"] = {"operations_per_second": operations, "bytes_per_second": bandwidth}
    for row in result.rows:
        rows = row["concurrency"]
        floor = sum(max(rows * needed / operations, read / bandwidth) for needed, read in work)
        row["floor_ms"] = round(1e3 * floor, 3)
        row["share"] = round(floor * row["chunks_per_second"] / rows, 3)
    result.save()


async def main() -> int:
    parser = parser_for(__doc__)
    flag = parser.add_argument
    flag("--concurrency", type=counts, default=[1, 16])
    flag("--rounds", type=int, default=20, help="each robot's requests in a run")
    flag("--no-baseline", action="store_true", help="leave out the floor")
    arguments = parser.parse_args()
    weights, most = arguments.weights or "random", max(arguments.concurrency)
    workload = {"cameras": CAMERAS, "state": STATE, "rounds": arguments.rounds, "runs": RUNS}
    result = Result("pi05", arguments, model="pi05", weights=weights, workload=workload)
    with serving("configs/pi05.yaml", weights) as url:
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            fleet = Robots(session, url, 2 * most)
            usages = [(await fleet.post(number))["metadata"]["usage"] for number in range(2 * most)]
            workload["prompt_tokens"] = statistics.median_low(u["prompt_tokens"] for u in usages)
            async with fleet.over_openpi(most) as robots:
                drift = result.content["batching_drift"] = await batching_drift(robots)
            print(f"{workload['prompt_tokens']} tokens; batching moves an action by {drift:.2g}")
            routes = {"openpi, pixels": fleet.over_openpi, "/generate, JPEG": fleet.over_http}
            for (route, connect), count in itertools.product(routes.items(), arguments.concurrency):
                async with connect(count) as robots:
                    await run(robots, 3)
                    figures = medians([await run(robots, arguments.rounds) for _ in range(RUNS)])
                result.add({"route": route, "concurrency": count} | figures)
    if not arguments.no_baseline:
        add_floor(result, weights)
    if drift > MOST_DRIFT:
        raise StartupError("batched actions differ from lone ones, so the figures do not count")
    return 0


if __name__ == "__main__":
    raise SystemExit(run_main(main))
