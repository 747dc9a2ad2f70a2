"""Named tensors in the shape that Dynamo's KServe frontend carries."""

import contextlib
from collections.abc import AsyncGenerator

import numpy as np

from mstar.api.fields import Json
from mstar.engine import Engine
from mstar.errors import BadRequest
from mstar.integrations.kserve.service import Inference, Service
from mstar.integrations.kserve.signature import Form, inputs_of, outputs_of


def tensor_config(engine: Engine, name: str) -> Json:
    def listed(forms: dict[str, Form]) -> list[Json]:
        return [_metadata(key, *form) for key, form in forms.items()]

    family = type(engine.model)
    return {
        "name": name,
        "inputs": listed(inputs_of(family)),
        "outputs": listed(outputs_of(family)),
    }


async def tensors(service: Service, name: str, request: Json) -> AsyncGenerator[Json]:
    inputs = {tensor["metadata"]["name"]: _array(tensor) for tensor in request["tensors"]}
    # Each value comes as {its type: the value}.
    typed = request.get("parameters") or {}
    parameters = {key: value for key, entry in typed.items() for value in entry.values()}
    if parameters.get("sequence_id"):
        raise BadRequest("Dynamo does not keep a sequence on one worker; use /v1/realtime")
    options = {k: v for k, v in parameters.items() if not k.startswith("triton_")}
    wanted = {output["name"] for output in request.get("outputs") or ()}
    asked = request.get("model") or name
    inference = Inference(inputs, options, adapter=None if asked == name else asked)
    async with contextlib.aclosing(service.answer(inference)) as responses:
        async for outputs, _ in responses:
            sent = [_tensor(*item) for item in outputs.items() if not wanted or item[0] in wanted]
            yield {"id": request.get("id"), "model": asked, "tensors": sent}


def _metadata(name: str, dtype: str, shape: tuple[int, ...]) -> Json:
    kind = "Bytes" if dtype == "object" else dtype.capitalize()
    return {"name": name, "data_type": kind, "shape": list(shape)}


def _tensor(name: str, array: np.ndarray) -> Json:
    metadata = _metadata(name, array.dtype.name, array.shape)
    if array.dtype == object:
        values: object = list(array)
    else:
        values = array.tobytes() if array.dtype == np.uint8 else array.ravel().tolist()
    return {"metadata": metadata, "data": {"data_type": metadata["data_type"], "values": values}}


def _array(tensor: Json) -> np.ndarray:
    metadata, values = tensor["metadata"], tensor["data"]["values"]
    try:
        if metadata["data_type"] == "Bytes":
            flat = np.array([bytes(element) for element in values], object)
        elif isinstance(values, bytes):
            flat = np.frombuffer(values, np.uint8)
        else:
            flat = np.array(values, metadata["data_type"].lower())
        return flat.reshape(metadata["shape"])
    except (TypeError, ValueError):
        raise BadRequest(f"input {metadata['name']!r} has a wrong type or shape") from None
