"""The deployment files, checked offline, and the launch script with its clients."""

import argparse
import os
import re
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
import soundfile
import yaml

from mstar.integrations.dynamo.roles import WorkerRole, add_role_flags
from mstar.launch import add_engine_flags, resolve_launch
from tests.conftest import ROOT
from tests.support.namespace import isolated
from tests.support.servers import free_port, is_gone, running

DEPLOY, EXAMPLES = ROOT / "deploy" / "dynamo", ROOT / "integrations" / "dynamo"


@pytest.fixture(scope="module")
def frontend_help():
    command = [sys.executable, "-m", "dynamo.frontend", "--help"]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def duty_of(command, frontend_help):
    """Checks the command's flags. None stands for the frontend."""
    python, option, module, *flags = command
    assert (python, option) == ("python3", "-m")
    if module == "dynamo.frontend":
        assert all(f"{flag} " in frontend_help for flag in flags if flag.startswith("--"))
        return None
    assert module == "mstar.integrations.dynamo"
    parser = argparse.ArgumentParser()
    add_engine_flags(parser, takes_model=True)
    add_role_flags(parser)
    arguments = parser.parse_args(flags)
    resolve_launch(arguments)
    return WorkerRole(arguments.role, arguments.use_encoder, arguments.publish_events)


@pytest.mark.parametrize(
    ("name", "roles"),
    [
        ("aggregated", {"worker": "aggregated"}),
        ("kv-routed", {"worker": "aggregated"}),
        ("disaggregated", {"prefill": "prefill", "decode": "decode"}),
    ],
)
def test_a_manifest_keeps_the_operators_rules(name, roles, frontend_help):
    manifest = yaml.safe_load((DEPLOY / f"{name}.yaml").read_text())
    assert manifest["apiVersion"] + manifest["kind"] == "nvidia.com/v1beta1DynamoGraphDeployment"
    # `backendFramework` would have the operator rewrite our command as another engine's.
    assert list(manifest["spec"]) == ["components"]
    components, commands = manifest["spec"]["components"], {}
    assert len({component["name"].lower() for component in components}) == len(components)
    for component in components:
        assert re.fullmatch(r"[A-Za-z0-9]([-A-Za-z0-9]{0,61}[A-Za-z0-9])?", component["name"])
        assert component["runtimeVersionOverride"] == "1.6.1"
        [container] = component["podTemplate"]["spec"]["containers"]
        assert (container["name"], container["image"]) == ("main", "mstar:0.1.0")
        commands[component["type"]] = container["command"] + container["args"]
    frontend = commands.pop("frontend")
    assert duty_of(frontend, frontend_help) is None
    duties = {kind: duty_of(command, frontend_help) for kind, command in commands.items()}
    assert {kind: duty.role for kind, duty in duties.items()} == roles
    assert {duty.publish_events for duty in duties.values()} == {"kv" in frontend}


def launched(*arguments):
    port = free_port()
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "PORT": str(port)}
    return running([EXAMPLES / "launch.sh", *arguments, "--weights", "tiny"], port, environment)


def run_client(server, workers, name, *arguments):
    server.wait_for(lambda: server.log().count("Registered") >= workers)
    with httpx.Client(transport=httpx.HTTPTransport(retries=8)) as http:
        server.wait_for(lambda: http.get(f"{server.url}/v1/models").json()["data"], 60)
    command = [sys.executable, EXAMPLES / name, *arguments, "--url", server.url]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


@pytest.mark.slow
@isolated
def test_the_launch_script_and_its_clients_run(tmp_path):
    (speaker := tmp_path / "speaker.yaml").write_text("model: tests.toys.speaker:Speaker\n")
    with (
        launched("encode", "smolvlm", "--log-stats") as pictures,
        launched("aggregated", "--config", speaker) as speech,
    ):
        picture = ROOT / "docs" / "circle.png"
        assert run_client(pictures, 2, "chat.py", "What is it?", "--file", picture).strip()
        pictures.wait_for(lambda: "another engine → worker_0" in pictures.log(), 10)
        family = pictures.family()
        run_client(speech, 1, "speak.py", "Hello", tmp_path / "hello.wav")
    assert len(soundfile.read(tmp_path / "hello.wav")[0]) == 5 * 2400
    assert pictures.process.returncode == 0
    assert all(map(is_gone, family))
