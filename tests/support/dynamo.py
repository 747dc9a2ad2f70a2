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

    def worker(self, name, *arguments):
        """With a system port the frontend gets the tokenizer from it, as it does across hosts."""
        port = free_port()
        command = [*_MODULE, "mstar.integrations.dynamo", *map(str, arguments)]
        environment = self.environment | {"DYN_SYSTEM_PORT": str(port)}
        return running([*command, "--served-model-name", name], port, environment)

    def wait_until_listed(self, name, worker):
        worker.wait_for(lambda: f"Registered {name!r}" in worker.log())
        self.frontend.wait_for(lambda: f'"{name}"' in self.http.get("/v1/models").text, 60)


@contextlib.contextmanager
def dynamo_frontend(discovery_folder, *flags):
    port = free_port()
    environment = os.environ | local_environment(str(discovery_folder))
    environment["DYN_HTTP_PRE_COMMIT_ERROR_PEEK_MS"] = "200"
    address = ["--http-host", "127.0.0.1", "--http-port", str(port)]
    with (
        running([*_MODULE, "dynamo.frontend", *address, *flags], port, environment) as frontend,
        httpx.Client(
            base_url=frontend.url, transport=httpx.HTTPTransport(retries=8), timeout=120
        ) as http,
    ):
        yield Dynamo(frontend, environment, http)
