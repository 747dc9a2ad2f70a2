"""Starts every command line in deploy/ with a text model and a speech model.

Each has a network namespace for its pod, so it keeps its own ports and addresses.
"""

import contextlib
import json
import os
import re
from collections import defaultdict

import httpx
import pytest

from tests.deploy.files import (
    BIN,
    DEPLOY,
    FRONTENDS,
    compose_services,
    manifests,
    pods_of,
    rendered,
    variables_of,
)
from tests.support.namespace import BRIDGE, hosts, isolated
from tests.support.servers import running

TEXT, SPEECH, SHIPPED = "llama", "kokoro", "smolvlm"


def command_lines():
    """Each distinct one with the URLs of its probes, and the variables of each program."""
    probes, variables = defaultdict(set), defaultdict(dict)

    def on_this_network(words):
        return [re.sub(r"//[\w-]*etcd:", f"//{BRIDGE}:", word or "") for word in words]

    def note(command, given, urls=()):
        probes[tuple(on_this_network(command))].update(urls)
        variables[tuple(command[:3])].update(
            zip(given, on_this_network(given.values()), strict=True)
        )

    charts = [document for frontend in FRONTENDS for document in rendered(frontend=frontend)]
    for pod in pods_of([*manifests(), *charts]):
        [container] = pod["spec"]["containers"]
        ports = {port["name"]: port["containerPort"] for port in container.get("ports", ())}
        gets = [value["httpGet"] for key, value in container.items() if key.endswith("Probe")]
        urls = [f":{ports[get['port']]}{get['path']}" for get in gets]
        note(container["command"] + container["args"], variables_of(container), urls)
    for service in compose_services().values():
        note(service["command"], service.get("environment", {}))
    note(json.loads(re.search("^CMD (.+)", (DEPLOY / "Dockerfile").read_text(), re.M)[1]), {})
    return probes, variables


def answers(url, body=None):
    with contextlib.suppress(httpx.TransportError):
        method = "POST" if body else "GET"
        return httpx.request(method, url, json=body, timeout=60, trust_env=False).is_success


def assert_serves(server, name, is_triton=False):
    if is_triton:
        path, body = f"/v2/models/{name}_unary/generate", {"text_input": "Hello."}
        body |= {} if SPEECH in name else {"max_tokens": 2}
    elif SPEECH in name:
        path, body = "/v1/audio/speech", {"model": name, "input": "Hello."}
    else:
        path, body = "/v1/completions", {"model": name, "prompt": "Hello.", "max_tokens": 2}
    server.wait_for(lambda: answers(server.url + path, body), 60)


@pytest.mark.slow
@isolated
def test_every_command_line_serves_text_and_speech(tmp_path):
    probes, variables = command_lines()
    [etcd] = [command for command in probes if command[0] == "etcd"]
    frontends = [command for command in probes if "dynamo.frontend" in command]
    engines = [
        (command, model) for command in probes if SHIPPED in command for model in (TEXT, SPEECH)
    ]
    assert len(probes) == 1 + len(frontends) + len(engines) / 2
    with contextlib.ExitStack() as stack:
        pods = stack.enter_context(hosts(len(frontends) + len(engines)))

        def start(command, words):
            pod, path = pods.pop(), f"{BIN}:{os.environ['PATH']}"
            environment = os.environ | {"PATH": path} | variables[command[:3]]
            return stack.enter_context(
                running([*pod.enter, *words], 8000, environment, pod.address)
            )

        def wait_for_probes(server, command):
            urls = [f"http://{server.host}{url}" for url in probes[command]]
            server.wait_for(lambda: all(map(answers, urls)))

        flags = [word.replace("=/data", f"={tmp_path}") for word in etcd[1:]]
        wait_for_probes(stack.enter_context(running([BIN / "etcd", *flags], host=BRIDGE)), etcd)
        routers = [start(command, command) for command in frontends]
        started = []
        for number, (command, model) in enumerate(engines):
            name = f"{model}-{'roles' if '--role' in command else number}"
            words = [model if word == SHIPPED else word for word in command]
            words += ["--weights", "tiny", "--served-model-name", name]
            started.append((start(command, words), command, name))

        for router, command in zip(routers, frontends, strict=True):
            wait_for_probes(router, command)
        behind_dynamo = {}
        for server, command, name in started:
            if name == f"{SPEECH}-roles":
                # Only a token-mode model can be disaggregated.
                assert server.process.wait(240) == 2
                assert "roles need Dynamo's token mode" in server.log()
            elif "serve" in command:
                wait_for_probes(server, command)
                assert_serves(server, name, "triton" in command)
            else:
                server.wait_for(lambda server=server: answers(f"http://{server.host}:9090/health"))
                wait_for_probes(server, command)
                behind_dynamo[name] = "--publish-events" in command
        for router, command in zip(routers, frontends, strict=True):
            for name, publishes in behind_dynamo.items():
                if publishes or "kv" not in command:
                    assert_serves(router, name)

        serving = [server for server, _, _ in started if server.process.poll() is None]
        for server in serving:
            server.process.terminate()
        assert [server.process.wait(50) for server in serving] == [0] * (len(engines) - 2)
