"""Asks the ensemble in which Whisper feeds SmolLM2."""

import argparse
from pathlib import Path

import numpy as np
from tensors import tensors
from tritonclient.grpc import InferenceServerClient

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("recording", type=Path)
parser.add_argument("--model", default="spoken_question")
parser.add_argument("--url", default="localhost:8001")
arguments = parser.parse_args()

inputs = {
    "audio": np.array([arguments.recording.read_bytes()], object),
    "apply_chat_template": np.array([True]),
    "sampling_parameters": np.array(['{"max_tokens": 32}'], object),
}
with InferenceServerClient(arguments.url) as client:
    result = client.infer(arguments.model, tensors(inputs))
print("Heard:", result.as_numpy("transcript")[0].decode().strip())
print("Answer:", result.as_numpy("text_output")[0].decode())
