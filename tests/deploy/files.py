"""Reads deploy/ as Helm, Kubernetes and Docker would."""

import json
import re
import subprocess
import sys
from pathlib import Path

import yaml

from tests.conftest import ROOT

DEPLOY = ROOT / "deploy"
FRONTENDS = ("standalone", "dynamo", "triton")
BIN = Path(sys.executable).parent


def helm(*arguments, **values):
    command = [BIN / "helm", *arguments, DEPLOY / "helm" / "mstar", "--values", "-"]
    done = subprocess.run(
        command, input=json.dumps(values), capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def rendered(**values):
    return list(filter(None, yaml.safe_load_all(helm("template", "demo", **values))))


def manifests():
    paths = [DEPLOY / "cache.yaml", *DEPLOY.glob("dynamo/*.yaml"), *DEPLOY.glob("triton/*.yaml")]
    documents = [d for path in sorted(paths) for d in yaml.safe_load_all(path.read_text())]
    return [document for document in documents if "kind" in document]


def pods_of(documents):
    for document in documents:
        if document["kind"] == "Deployment":
            yield document["spec"]["template"]
        elif document["kind"] == "DynamoGraphDeployment":
            yield from (component["podTemplate"] for component in document["spec"]["components"])


def compose_services():
    text = (DEPLOY / "dynamo" / "compose.yaml").read_text()
    return yaml.safe_load(re.sub(r"\$\{\w+:-(.*?)\}", r"\1", text))["services"]


def variables_of(container):
    return {
        entry["name"]: entry["value"] for entry in container.get("env") or () if "value" in entry
    }
