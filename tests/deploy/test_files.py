"""The chart, the manifests and the Dockerfile, with nothing started."""

import re
import shlex
import subprocess

import pytest
import yaml
from kubernetes.client import models as kubernetes

from mstar.cli.main import build_parser
from mstar.engine import parse_config
from tests.conftest import ROOT
from tests.deploy.files import (
    BIN,
    DEPLOY,
    FRONTENDS,
    compose_services,
    helm,
    manifests,
    pods_of,
    rendered,
    variables_of,
)

pytestmark = pytest.mark.slow


def assert_fits(value, kind):
    """Against the field names and types of Kubernetes's own Python client."""
    if inner := re.fullmatch(r"list\[(.+)\]|dict\(str, (.+)\)", kind):
        for item in value if inner[1] else value.values():
            assert kind == "dict(str, str)" or assert_fits(item, inner[1] or inner[2])
    elif model := getattr(kubernetes, kind, None):
        fields = {key: model.openapi_types[name] for name, key in model.attribute_map.items()}
        assert value.keys() <= fields.keys(), kind
        for key, item in value.items():
            assert_fits(item, fields[key])
    else:
        assert kind in ("object", type(value).__name__), (value, kind)
    return True


def assert_sound(documents):
    pods = list(pods_of(documents))
    names = {(document["kind"], document["metadata"]["name"]) for document in documents}
    for document in documents:
        if document["kind"] != "DynamoGraphDeployment":
            assert_fits(document, f"V1{document['kind']}")
        if document["kind"] == "Service":
            selector, ports = document["spec"]["selector"], document["spec"]["ports"]
            [pod] = [pod for pod in pods if pod.get("metadata", {}).get("labels") == selector]
            opened = {port["name"] for port in pod["spec"]["containers"][0]["ports"]}
            assert {port["targetPort"] for port in ports} <= opened
    engines = [pod for pod in pods if "resources" in pod["spec"]["containers"][0]]
    assert engines
    for pod in engines:
        assert_fits(pod, "V1PodTemplateSpec")
        [container], volumes = pod["spec"]["containers"], pod["spec"]["volumes"]
        assert int(container["resources"]["limits"]["nvidia.com/gpu"])
        assert container["env"][0]["valueFrom"]["secretKeyRef"]["key"] == "HF_TOKEN"
        assert pod["spec"]["terminationGracePeriodSeconds"] >= 45
        mounts = {mount["name"]: mount["mountPath"] for mount in container["volumeMounts"]}
        assert list(mounts) == [volume["name"] for volume in volumes]
        assert f"VOLUME {mounts['cache']}\n" in (DEPLOY / "Dockerfile").read_text()
        assert ("PersistentVolumeClaim", volumes[0]["persistentVolumeClaim"]["claimName"]) in names


def engine_of(**values):
    containers = (pod["spec"]["containers"][0] for pod in pods_of(rendered(**values)))
    return next(container for container in containers if container["name"] == "mstar")


def test_the_manifests_have_a_token_a_cache_and_a_gpu():
    assert_sound(manifests())


@pytest.mark.parametrize("frontend", FRONTENDS)
def test_the_chart_passes_lint_and_renders(frontend):
    helm("lint", "--strict", frontend=frontend)
    assert_sound(rendered(frontend=frontend))


def test_values_reach_the_pod():
    config = {"model": "llama", "rank_devices": {1: 0}, "max_seq_len": 2_000_000}
    config["node_groups"] = [{"node_names": ["LLM"], "ranks": [0, 1]}]
    values = {"config": config, "gpus": 2, "args": ["--timeout", 1_000_000], "apiKeySecret": "key"}
    values |= {"resources": {"limits": {"memory": "8Gi"}}, "env": [{"name": "A", "value": "1"}]}
    assert_sound(documents := rendered(**values))
    [stored] = [d["data"]["config.yaml"] for d in documents if d["kind"] == "ConfigMap"]
    assert parse_config(yaml.safe_load(stored)) == parse_config(config)
    container = engine_of(**values)
    assert container["args"][-4:] == ["--config", "/etc/mstar/config.yaml", "--timeout", "1000000"]
    assert container["resources"] == {"limits": {"memory": "8Gi", "nvidia.com/gpu": 2}}
    assert [entry["name"] for entry in container["env"]] == ["HF_TOKEN", "MSTAR_API_KEY", "A"]


def test_new_weights_get_a_new_dynamo_namespace_and_scaling_does_not():
    def suffix(**values):
        return variables_of(engine_of(frontend="dynamo", **values))["DYN_NAMESPACE_WORKER_SUFFIX"]

    assert suffix() == suffix(replicas=3) != suffix(args=["--revision", "v2"])


@pytest.mark.parametrize(
    ("values", "reason"),
    [({"replica": 2}, "replica"), ({"frontend": "triton", "apiKeySecret": "a"}, "only the stand")],
)
def test_values_that_would_do_nothing_are_refused(values, reason):
    with pytest.raises(AssertionError, match=reason):
        rendered(**values)


def test_the_image_has_what_the_files_use():
    build = compose_services()["worker"]["build"]
    text = (DEPLOY / "dynamo" / build["context"] / build["dockerfile"]).read_text()
    sources = [s for line in re.findall("^COPY (.+)", text, re.M) for s in shlex.split(line)[:-1]]
    assert [source for source in sources if not (ROOT / source).exists()] == []
    parts = (
        build_parser().parse_args(["install", *re.search('PARTS="(.+)"', text)[1].split()]).parts
    )
    assert {"kokoro", "metrics", "dynamo-frontend", "mooncake", "triton"} <= set(parts)


def test_the_triton_install_has_left_a_command():
    done = subprocess.run(
        [BIN / "tritonserver", "--help"], capture_output=True, check=False, env={}
    )
    assert b"--model-repository" in done.stdout + done.stderr
