"""Asking Triton, or Dynamo's KServe frontend, over gRPC."""

import contextlib
import json
import queue

import numpy as np
import tritonclient.grpc as grpc
from tritonclient.utils import np_to_triton_dtype


def tensors(**values):
    """Arrays go as they are, dicts as JSON, and flags, strings and lists of them as vectors."""
    inputs = []
    for name, value in values.items():
        array = json.dumps(value) if isinstance(value, dict) else value
        if not isinstance(array, np.ndarray):
            elements = array if isinstance(array, list) else [array]
            array = np.array(elements, bool if isinstance(array, bool) else object)
        inputs.append(grpc.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype)))
        inputs[-1].set_data_from_numpy(array)
    return inputs


def arrays(result):
    return {output.name: result.as_numpy(output.name) for output in result.get_response().outputs}


def grpc_client(server):
    return grpc.InferenceServerClient(f"127.0.0.1:{server.port + 1}")


class Stream:
    """An open gRPC stream, whose errors come with their status codes."""

    def __init__(self, client):
        self._client, self._arrived = client, queue.Queue()
        client.start_stream(
            lambda result, error: self._arrived.put((result, error)),
            headers={"triton_grpc_error": "true"},
        )

    def send(self, model, inputs, **options):
        self._client.async_stream_infer(
            model, tensors(**inputs), enable_empty_final_response=True, **options
        )

    def receive(self):
        result, error = self._arrived.get(timeout=120)
        if error:
            raise error
        return result

    def responses(self, requests=1):
        """Until that many requests have ended."""
        while requests:
            yield (result := self.receive())
            requests -= result.get_response().parameters["triton_final_response"].bool_param


@contextlib.contextmanager
def open_stream(server, cancel=False):
    """Triton 2.51 can crash when a cancel meets a request's end, so cancel only endless ones."""
    with grpc_client(server) as client:
        try:
            yield Stream(client)
        finally:
            client.stop_stream(cancel_requests=cancel)


@contextlib.contextmanager
def grpc_stream(server, model, *, cancel=False, **values):
    """The responses to one request."""
    with open_stream(server, cancel) as stream:
        stream.send(model, values)
        yield stream.responses()
