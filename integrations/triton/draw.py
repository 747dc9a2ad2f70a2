"""Saves a picture that a model draws."""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image
from tensors import tensors
from tritonclient.grpc import InferenceServerClient

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("prompt")
parser.add_argument("output", type=Path)
parser.add_argument("--model", required=True, help="the unary model of one that outputs images")
parser.add_argument("--url", default="localhost:8001")
arguments = parser.parse_args()

inputs = {
    "text_input": np.array([arguments.prompt], object),
    "output_modalities": np.array(["image"], object),
}
with InferenceServerClient(arguments.url) as client:
    result = client.infer(arguments.model, tensors(inputs))
Image.fromarray(result.as_numpy("image_output")[0]).save(arguments.output)
