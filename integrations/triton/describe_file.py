"""Transcribes a recording, or asks about a video, in one unary call."""

import argparse
from pathlib import Path

import numpy as np
from tensors import tensors
from tritonclient.grpc import InferenceServerClient

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("file", type=Path)
parser.add_argument("--kind", choices=("audio", "video"), default="audio")
parser.add_argument("--text", default="", help="a question, or a hint for a recogniser")
parser.add_argument("--model", default="whisper_unary")
parser.add_argument("--url", default="localhost:8001")
arguments = parser.parse_args()

inputs = {
    arguments.kind: np.array([arguments.file.read_bytes()], object),
    "text_input": np.array([arguments.text], object),
}
with InferenceServerClient(arguments.url) as client:
    result = client.infer(arguments.model, tensors(inputs))
print(result.as_numpy("text_output")[0].decode().strip())
