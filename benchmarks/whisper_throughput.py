"""Whisper's throughput as one worker, and as two workers under MPS, with random weights."""

import argparse
import asyncio
import contextlib
import io
import os
import shlex
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import aiohttp
import numpy as np
import soundfile

from mstar.bench.report import describe_run, save

CONFIGS = Path(__file__).parents[1] / "configs"
LAYOUTS = {"colocated": CONFIGS / "whisper.yaml", "split": CONFIGS / "whisper_split.yaml"}
CLIP_SECONDS, SAMPLE_RATE, OUTPUT_TOKENS, RUNS = 30, 16_000, 100, 3


def make_clip(seed: int) -> bytes:
    noise = np.random.default_rng(seed).integers(-3000, 3000, CLIP_SECONDS * SAMPLE_RATE, np.int16)
    file = io.BytesIO()
    soundfile.write(file, noise, SAMPLE_RATE, format="WAV")
    return file.getvalue()


@contextlib.contextmanager
def serving(config: Path, weights: str) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "mstar.cli", "serve", "--config", str(config)]
    command += ["--weights", weights, "--host", "127.0.0.1", "--port", str(port)]
    environment = os.environ | {"MSTAR_API_KEY": ""}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as server:
        try:
            if not any("is ready at" in line for line in server.stdout):
                sys.exit(f"the server for {config.name} did not start")
            yield f"http://127.0.0.1:{port}/v1/audio/transcriptions"
        finally:
            server.terminate()
            server.communicate()


async def transcribe(session: aiohttp.ClientSession, url: str, clip: bytes) -> None:
    form = aiohttp.FormData(
        {"language": "en", "ignore_eos": "true", "max_output_tokens": str(OUTPUT_TOKENS)}
    )
    form.add_field("file", clip, filename="clip.wav", content_type="audio/wav")
    async with session.post(url, data=form) as response:
        reply = await response.json()
    if not response.ok or reply["usage"]["output_tokens"] != OUTPUT_TOKENS:
        raise RuntimeError(f"an unexpected reply: {reply}")


async def measure(url: str, concurrency: int, rounds: int) -> list[float]:
    """Seconds of audio per second, for each run after the warm-up. No clip is sent twice."""
    speeds, count = [], concurrency * rounds
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:

        async def client(clips: list[bytes]) -> None:
            while clips:
                await transcribe(session, url, clips.pop())

        for run in range(1 + RUNS):
            clips = [make_clip(run * count + index) for index in range(count)]
            started = time.perf_counter()
            await asyncio.gather(*(client(clips) for _ in range(concurrency)))
            speeds.append(round(count * CLIP_SECONDS / (time.perf_counter() - started), 1))
    return speeds[1:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, required=True, help="the JSON file to write")
    parser.add_argument("--commit", help="the commit to record (default: from git)")
    parser.add_argument("--weights", default="random")
    parser.add_argument("--concurrency", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=3, help="clips per client in each run")
    arguments = parser.parse_args()
    rows = []
    result = describe_run(shlex.join(["python", *sys.argv]), arguments.commit) | {
        "model": "whisper",
        "weights": arguments.weights,
        "workload": {
            "clip_seconds": CLIP_SECONDS,
            "output_tokens": OUTPUT_TOKENS,
            "rounds": arguments.rounds,
            "runs": RUNS,
        },
        "rows": rows,
    }
    for layout, config in LAYOUTS.items():
        with serving(config, arguments.weights) as url:
            speeds = asyncio.run(measure(url, arguments.concurrency, arguments.rounds))
        rows.append(
            {
                "layout": layout,
                "concurrency": arguments.concurrency,
                "times_real_time": statistics.median(speeds),
                "runs": speeds,
            }
        )
        print(rows[-1], flush=True)
        save(arguments.output, result)


if __name__ == "__main__":
    main()
