"""Saves speech as a WAV file."""

import argparse
from pathlib import Path

import numpy as np
import soundfile
from tensors import tensors
from tritonclient.grpc import InferenceServerClient

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text")
parser.add_argument("output", type=Path)
parser.add_argument("--voice")
parser.add_argument("--model", required=True, help="the unary model of one that speaks")
parser.add_argument("--url", default="localhost:8001")
arguments = parser.parse_args()

inputs = {
    "text_input": np.array([arguments.text], object),
    "output_modalities": np.array(["audio"], object),
}
options = {"voice": arguments.voice} if arguments.voice else {}
with InferenceServerClient(arguments.url) as client:
    result = client.infer(arguments.model, tensors(inputs), parameters=options)
soundfile.write(
    arguments.output, result.as_numpy("audio_output"), result.as_numpy("sample_rate")[0]
)
