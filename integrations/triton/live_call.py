"""Feeds a recording to a duplex model 80 ms at a time, and saves what it says."""

import argparse
import secrets
from pathlib import Path

import numpy as np
import soundfile
from tensors import tensors
from tritonclient.grpc import InferenceServerClient

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("recording", type=Path, help="a mono sound file")
parser.add_argument("output", type=Path)
parser.add_argument("--model", required=True, help="the unary model of one that takes live input")
parser.add_argument("--url", default="localhost:8001")
arguments = parser.parse_args()

samples, rate = soundfile.read(arguments.recording, dtype="float32")
pieces = np.split(samples, range(rate * 80 // 1000, len(samples), rate * 80 // 1000))
sequence, heard = secrets.token_hex(8), []
shared = {
    "audio_sample_rate": np.array([rate], np.uint32),
    "output_modalities": np.array(["audio"], object),
}
with InferenceServerClient(arguments.url) as client:
    for index, piece in enumerate(pieces):
        result = client.infer(
            arguments.model,
            tensors(shared | {"audio_samples": piece}),
            sequence_id=sequence,
            sequence_start=index == 0,
            sequence_end=index == len(pieces) - 1,
        )
        # Each response has what the model has said since the one before, which may be nothing.
        if result.as_numpy("audio_output") is not None:
            heard.append(result.as_numpy("audio_output"))
            output_rate = result.as_numpy("sample_rate")[0]
soundfile.write(arguments.output, np.concatenate(heard), output_rate)
