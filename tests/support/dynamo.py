"""Dynamo's own frontend, and mstar workers behind it."""

import contextlib
import os
import sys
from dataclasses import dataclass

import httpx

from mstar.integrations.dynamo.local import local_environment
from tests.support.servers import Running, free_port, running

_MODULE = [sys.executable, "-m"]


@dataclass
class Dynamo:
    frontend: Running
    environment: dict
    http: httpx.Client

    def worker(self, name, *arguments, host=None):
        """With a system port the frontend gets the tokenizer from it, as it does across hosts."""
        port = free_port()
        command = [*_MODULE, "mstar.integrations.dynamo", *map(str, arguments)]
        environment = self.environment | {"DYN_SYSTEM_PORT": str(port)}
        command += ["--served-model-name", name]
        if host:
            command, environment = host.enter + command, environment | addresses(host.address)
        return running(command, port, environment, host.address if host else "127.0.0.1")

    def wait_until_listed(self, name, worker):
        worker.wait_for(lambda: f"Registered {name!r}" in worker.log())
        self.frontend.wait_for(lambda: f'"{name}"' in self.http.get("/v1/models").text, 60)


def addresses(address):
    return {name: address for name in local_environment("") if name.endswith("_HOST")}


@contextlib.contextmanager
def dynamo_frontend(discovery_folder, *flags, **variables):
    port = free_port()
    environment = os.environ | local_environment(str(discovery_folder)) | variables
    environment["DYN_HTTP_PRE_COMMIT_ERROR_PEEK_MS"] = "200"
    address = ["--http-host", "127.0.0.1", "--http-port", str(port)]
    with (
        running([*_MODULE, "dynamo.frontend", *address, *flags], port, environment) as frontend,
        httpx.Client(
            base_url=frontend.url, transport=httpx.HTTPTransport(retries=8), timeout=120
        ) as http,
    ):
        yield Dynamo(frontend, environment, http)
