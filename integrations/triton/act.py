"""Sends a camera frame and a state as arrays, and prints the actions."""

import argparse

import numpy as np
from tensors import tensors
from tritonclient.grpc import InferenceServerClient

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("task")
parser.add_argument("state", type=float, nargs="+")
parser.add_argument("--model", required=True, help="a unary model with a robot_state input")
parser.add_argument("--url", default="localhost:8001")
arguments = parser.parse_args()

with InferenceServerClient(arguments.url) as client:
    declared = {entry.name: entry for entry in client.get_model_metadata(arguments.model).inputs}
    inputs = {
        "text_input": np.array([arguments.task], object),
        "output_modalities": np.array(["action"], object),
        "image_pixels": np.zeros((1, 224, 224, 3), np.uint8),
        "robot_state": np.array(
            arguments.state, np.float32, ndmin=len(declared["robot_state"].shape)
        ),
    }
    result = client.infer(arguments.model, tensors(inputs))
print(result.as_numpy("action_output").tolist())
