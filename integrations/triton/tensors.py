"""What the examples share."""

import numpy as np
from tritonclient.grpc import InferInput
from tritonclient.utils import np_to_triton_dtype


def tensors(arrays: dict[str, np.ndarray]) -> list[InferInput]:
    inputs = []
    for name, array in arrays.items():
        inputs.append(InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype)))
        inputs[-1].set_data_from_numpy(array)
    return inputs
