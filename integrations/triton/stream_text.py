"""Streams a reply over gRPC. With --image it asks about a picture."""

import argparse
import asyncio
import json
from collections.abc import AsyncIterator
from pathlib import Path

import numpy as np
from tensors import tensors
from tritonclient.grpc.aio import InferenceServerClient

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("question")
parser.add_argument("--image", type=Path)
parser.add_argument("--model", default="smolvlm")
parser.add_argument("--url", default="localhost:8001")
arguments = parser.parse_args()


async def requests() -> AsyncIterator[dict]:
    inputs = {
        "text_input": np.array([arguments.question], object),
        "apply_chat_template": np.array([True]),
        "stream": np.array([True]),
        "sampling_parameters": np.array([json.dumps({"max_tokens": 64})], object),
    }
    if arguments.image:
        inputs["image"] = np.array([arguments.image.read_bytes()], object)
    yield {"model_name": arguments.model, "inputs": tensors(inputs)}


async def main() -> None:
    async with InferenceServerClient(arguments.url) as client:
        async for result, error in client.stream_infer(requests()):
            if error:
                raise error
            print(result.as_numpy("text_output")[0].decode(), end="", flush=True)
    print()


asyncio.run(main())
