"""Asking Triton over gRPC, as a client of its vLLM backend does."""

import contextlib
import queue

import numpy as np
import tritonclient.grpc as grpc


def tensors(**values):
    inputs = []
    for name, value in values.items():
        is_flag = isinstance(value, bool)
        inputs.append(grpc.InferInput(name, [1], "BOOL" if is_flag else "BYTES"))
        inputs[-1].set_data_from_numpy(np.array([value], bool if is_flag else object))
    return inputs


@contextlib.contextmanager
def grpc_stream(server, model, *, cancel=False, **values):
    """The responses to one request.

    Triton 2.51 can crash when a cancel meets a request's end, so only endless ones are cancelled.
    """
    arrived = queue.Queue()

    def responses():
        while True:
            result, error = arrived.get(timeout=120)
            if error:
                raise error
            yield result
            if result.get_response().parameters["triton_final_response"].bool_param:
                return

    with grpc.InferenceServerClient(f"127.0.0.1:{server.port + 1}") as client:
        client.start_stream(
            lambda result, error: arrived.put((result, error)),
            headers={"triton_grpc_error": "true"},
        )
        client.async_stream_infer(model, tensors(**values), enable_empty_final_response=True)
        try:
            yield responses()
        finally:
            client.stop_stream(cancel_requests=cancel)
