"""A real Triton server, and asking it or Dynamo's KServe frontend over gRPC."""

import contextlib
import json
import queue
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import httpx
import numpy as np
import tritonclient.grpc as grpc
from tritonclient.utils import np_to_triton_dtype

from mstar.engine import parse_config
from mstar.integrations.triton.local import server_command
from mstar.integrations.triton.repository import UNARY_SUFFIX, model_files, write_files
from tests.conftest import ROOT
from tests.support.metrics import Scrape
from tests.support.servers import Running, free_port, is_gone, running, wait_for


@dataclass(kw_only=True)
class Triton(Running):
    """A server that loads and unloads models when told to."""

    repository: Path

    def write(self, name, model, parameters=(), **config):
        config = parse_config({"model": model, "weights": "tiny"} | config)
        write_files(self.repository, model_files(name, config, dict(parameters)))

    def control(self, action, name):
        return httpx.post(f"{self.url}/v2/repository/models/{name}/{action}", timeout=500)

    def load(self, *names):
        """Each with its unary model, all at once."""
        names = [name + suffix for name in names for suffix in ("", UNARY_SUFFIX)]
        with ThreadPoolExecutor(len(names)) as pool:
            for reply in pool.map(lambda name: self.control("load", name), names):
                assert reply.is_success, reply.text + self.log()

    def unload(self, name):
        for suffix in (UNARY_SUFFIX, ""):
            self.control("unload", name + suffix).raise_for_status()

    def generate(self, model, route="generate", **body):
        return httpx.post(f"{self.url}/v2/models/{model}/{route}", json=body, timeout=120)

    def infer(self, model, inputs, **options):
        with grpc_client(self) as client:
            return arrays(client.infer(model, tensors(**inputs), **options))

    def example(self, name, model, *arguments):
        """What that client in integrations/triton prints."""
        command = [sys.executable, ROOT / "integrations" / "triton" / f"{name}.py", *arguments]
        command += ["--model", model, "--url", f"127.0.0.1:{self.port + 1}"]
        done = subprocess.run(command, capture_output=True, check=False)
        assert done.returncode == 0, done.stderr.decode()
        return done.stdout.decode()

    def scrape(self):
        return Scrape(httpx.get(f"http://127.0.0.1:{self.port + 2}/metrics").text)


@contextlib.contextmanager
def triton_server(repository, **variables):
    port = free_port()
    command, environment = server_command(repository, "127.0.0.1", port)

    def is_live():
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(f"{server.url}/v2/health/live").is_success

    command += ["--model-control-mode=explicit", "--log-info=false"]
    with running(command, port, environment | variables) as started:
        server = Triton(**vars(started), repository=repository)
        server.wait_for(is_live)
        yield server
        family = server.family()
    wait_for(lambda: all(map(is_gone, family)), 10)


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
