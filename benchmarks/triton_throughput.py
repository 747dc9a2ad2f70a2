"""Throughput through Triton, streamed and unary, beside the standalone server's in the same run."""

import asyncio
import csv
import functools
import json
import shlex
import statistics
import subprocess
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Any

import aiohttp
import numpy as np
from tritonclient.grpc import aio

from benchmarks.harness import Result, parser_for, serving
from mstar.launch import run_main

CONFIG = "model_repository/smollm2/mstar.yaml"
PROMPT = "The lighthouse keeper wrote in the log each evening, and on the night of the storm"
ROUNDS = 2

# Makes one request, and gives the number of tokens in its reply.
Ask = Callable[[], Awaitable[int]]


async def ask_standalone(session: aiohttp.ClientSession, url: str, options: dict[str, Any]) -> int:
    body = options | {"prompt": PROMPT, "stream": True, "stream_options": {"include_usage": True}}
    async with session.post(f"{url}/v1/completions", json=body, raise_for_status=True) as response:
        events = [line async for line in response.content if line.startswith(b"data: {")]
    return json.loads(events[-1][6:])["usage"]["completion_tokens"]


def inputs_for(options: dict[str, Any], stream: bool) -> list[aio.InferInput]:
    values = {"text_input": PROMPT, "sampling_parameters": json.dumps(options)}
    inputs = []
    for name, value in (values | {"stream": stream, "return_num_output_tokens": True}).items():
        is_flag = isinstance(value, bool)
        inputs.append(aio.InferInput(name, [1], "BOOL" if is_flag else "BYTES"))
        inputs[-1].set_data_from_numpy(np.array([value], bool if is_flag else object))
    return inputs


async def ask_streamed(client: aio.InferenceServerClient, options: dict[str, Any]) -> int:
    async def requests() -> AsyncIterator[dict[str, Any]]:
        yield {"model_name": "m", "inputs": inputs_for(options, stream=True)}

    tokens = 0
    async for result, error in client.stream_infer(requests()):
        if error:
            raise error
        tokens += result.as_numpy("num_output_tokens").item()
    return tokens


async def ask_unary(client: aio.InferenceServerClient, options: dict[str, Any]) -> int:
    result = await client.infer("m_unary", inputs_for(options, stream=False))
    return result.as_numpy("num_output_tokens").item()


async def speed(ask: Ask, concurrency: int) -> float:
    async def one_client() -> int:
        return sum([await ask() for _ in range(ROUNDS)])

    began = time.perf_counter()
    tokens = await asyncio.gather(*(one_client() for _ in range(concurrency)))
    return sum(tokens) / (time.perf_counter() - began)


def analyse(
    command: str, address: str, options: dict[str, Any], concurrency: int
) -> dict[str, Any]:
    """perf_analyzer's own report on the unary model."""
    request = {"text_input": [PROMPT], "sampling_parameters": [json.dumps(options)]}
    flags = f"-m m_unary -i grpc -u {address} --async --concurrency-range {concurrency}"
    flags += f" --measurement-mode count_windows --measurement-request-count {ROUNDS * concurrency}"
    with tempfile.TemporaryDirectory() as folder:
        data, report = Path(folder, "data.json"), Path(folder, "report.csv")
        data.write_text(json.dumps({"data": [request]}))
        # Replies end in waves, so its windows never agree as closely as it wants by default.
        files = ["--stability-percentage", "999", "--input-data", str(data), "-f", str(report)]
        subprocess.run([*shlex.split(command), *flags.split(), *files], check=True)
        [row] = csv.DictReader(report.read_text().splitlines())
    return {"flags": flags, **row}


async def main() -> int:
    parser = parser_for(__doc__)
    parser.add_argument("--concurrency", type=int, default=16)
    parser.add_argument("--output-tokens", type=int, default=64)
    parser.add_argument("--runs", type=int, default=3, help="for each way of asking")
    parser.add_argument("--perf-analyzer", metavar="COMMAND", help="also record a run of it")
    arguments = parser.parse_args()
    concurrency, tokens = arguments.concurrency, arguments.output_tokens
    options = {"max_tokens": tokens, "ignore_eos": True, "temperature": 0, "prefix_cache": False}
    result = Result("triton", arguments, config=CONFIG, weights=arguments.weights, options=options)
    server = (CONFIG, arguments.weights, "--served-model-name", "m")
    with serving(*server) as plain_url, serving(*server, "--frontend", "triton") as triton_url:
        address = f"127.0.0.1:{int(triton_url.rpartition(':')[2]) + 1}"
        patient = aiohttp.ClientTimeout(total=None)
        async with (
            aiohttp.ClientSession(timeout=patient, connector=aiohttp.TCPConnector(limit=0)) as http,
            aio.InferenceServerClient(address) as client,
        ):
            ways: dict[str, Ask] = {
                "Standalone, streamed": functools.partial(ask_standalone, http, plain_url, options),
                "Triton, gRPC streams": functools.partial(ask_streamed, client, options),
                "Triton, gRPC unary": functools.partial(ask_unary, client, options),
            }
            speeds: dict[str, list[float]] = {way: [] for way in ways}
            # The first run warms up. The ways take turns, so that a drift favours none.
            for _ in range(1 + arguments.runs):
                for way, ask in ways.items():
                    speeds[way].append(round(await speed(ask, concurrency), 1))
        standalone = statistics.median(speeds["Standalone, streamed"][1:])

        def record(way: str, rate: float, **details: Any) -> None:
            figures = {"tokens_per_second": rate, "share": round(rate / standalone, 3)}
            result.add({"layout": way, "concurrency": concurrency} | figures | details)

        for way, (_, *runs) in speeds.items():
            record(way, statistics.median(runs), runs=runs)
        if arguments.perf_analyzer:
            report = analyse(arguments.perf_analyzer, address, options, concurrency)
            rate = round(float(report["Inferences/Second"]) * tokens, 1)
            record("Triton, perf_analyzer", rate, perf_analyzer=report)
    return 0


if __name__ == "__main__":
    raise SystemExit(run_main(main))
