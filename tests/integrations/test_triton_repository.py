"""What `mstar triton init` writes, the shipped repository, and the deployment files."""

import argparse
import dataclasses
import json
import shutil

import pytest
from google.protobuf import text_format
from tritonclient.grpc.model_config_pb2 import ModelConfig

from mstar.cli import triton
from mstar.engine import load_config, parse_config
from mstar.errors import ConfigError, StartupError
from mstar.integrations.triton.parameters import arguments_from, on_instance_device
from mstar.launch import resolve_launch, shipped_configs
from mstar.registry import families
from tests.conftest import ROOT
from tests.support.samples import words
from tests.support.triton import triton_server

SHIPPED = ROOT / "model_repository"


def parse(*words):
    triton.add_flags(parser := argparse.ArgumentParser())
    return parser.parse_args(list(map(str, words)))


async def init(*words):
    assert await triton.run(parse("init", *words)) == 0


def model_config(folder):
    return text_format.Parse((folder / "config.pbtxt").read_text(), ModelConfig())


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc")
    return {str(path.relative_to(folder)): path.read_text() for path in files}


def distinct_repositories():
    """Today's, and that of each release unless it has the same files."""
    released = (ROOT / "tests" / "releases").glob("*/model_repository")
    changed = [folder for folder in released if contents(folder) != contents(SHIPPED)]
    return [
        pytest.param(SHIPPED, id="shipped"),
        *(pytest.param(f, id=f.parent.name) for f in changed),
    ]


async def test_the_shipped_repository_is_what_the_generator_writes(tmp_path):
    for config in SHIPPED.glob("*/mstar.yaml"):
        name = config.parent.name
        await init(tmp_path, "--config", config, "--served-model-name", name, "--enable-metrics")
    shipped = {k: v for k, v in contents(SHIPPED).items() if not k.startswith("spoken_question")}
    assert contents(tmp_path) == shipped


@pytest.mark.parametrize("name", sorted({*families(), *shipped_configs()}))
async def test_every_family_and_shipped_config_can_be_written(tmp_path, name):
    await init(name, tmp_path)
    streaming, unary = model_config(tmp_path / name), model_config(tmp_path / f"{name}_unary")
    assert (streaming.input, streaming.output) == (unary.input, unary.output)
    assert streaming.model_transaction_policy.decoupled > unary.model_transaction_policy.decoupled
    expected = resolve_launch(parse("init", name, tmp_path)).config
    assert load_config(tmp_path / name / "mstar.yaml") == expected


async def test_every_engine_flag_reaches_the_backend(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    (tmp_path / "weights").mkdir()
    flags = f"""--weights {tmp_path}/weights --cache-dir {tmp_path}/cache --timeout 5 --gpus 1,2
        --tensor-comm-protocol TCP --mooncake-port 9000 --tcp-transfer-device lo --enable-metrics
        --socket-path-prefix {tmp_path}/sockets --enable-nvtx --log-stats -O 0
        --log-stats-file {tmp_path}/profiles --chat-template {tmp_path}/chat.jinja
        --lora-modules a={tmp_path}/weights b=org/adapter --max-loras 2 --max-lora-rank 8
        --allow-runtime-lora --enable-lora --trust-remote-code
        --max-model-len 1k -tp 2 -dp 2 -ep --gpu-memory-utilization 0.5 -q fp8 --dtype half
        --device cuda --max-num-seqs 4 --max-num-batched-tokens 64 --block-size 32 --enforce-eager
        --enable-prefix-caching --no-enable-prefix-caching"""
    (tmp_path / "chat.jinja").write_text("{{ messages[0].content }}\n")
    await init("llama", "models", *flags.replace(f"{tmp_path}/", "./").split())
    given, defaults = parse("init", "llama", "models", *flags.split()), parse("init", "models")
    untried = {name for name, value in vars(given).items() if value == vars(defaults)[name]}
    # A folder has no revision, so tests/cli/test_hub.py tries that.
    untried.remove("revision")
    # The process's own format is written, as is its level.
    untried.remove("log_format")
    assert untried == {"config", "served_model_name", "log_level", "repository", "force", "run"}

    folder = tmp_path / "models" / "llama"
    parameters = {key: value.string_value for key, value in model_config(folder).parameters.items()}
    read = arguments_from(parameters | {"EXECUTION_ENV_PATH": "any"}, folder / "mstar.yaml")
    assert read.gpus == "1,2"
    assert dataclasses.asdict(resolve_launch(read)) == dataclasses.asdict(resolve_launch(given))


@pytest.mark.parametrize(
    ("parameters", "cause"),
    [({"timeout": "soon"}, "--timeout"), ({"log_stats": "yes"}, '"true" or "false"')],
)
def test_a_bad_parameter_is_named(parameters, cause):
    with pytest.raises(ConfigError, match=cause):
        arguments_from(parameters, SHIPPED / "smolvlm" / "mstar.yaml")


async def test_edited_files_are_replaced_only_by_force(tmp_path):
    await init("llama", tmp_path)
    await init("llama", tmp_path)
    with pytest.raises(StartupError, match=r"mstar\.yaml differs"):
        await init("llama", tmp_path, "--weights", "tiny")
    await init("llama", tmp_path, "--weights", "tiny", "--force")
    assert load_config(tmp_path / "llama" / "mstar.yaml").weights == "tiny"


def test_an_instance_gets_the_device_that_triton_gives_it():
    groups = [{"node_names": [node], "ranks": [rank]} for rank, node in enumerate("ab")]
    spread = parse_config({"model": "m", "node_groups": groups})
    together = parse_config({"model": "m", "node_groups": groups, "rank_devices": {0: 0, 1: 0}})
    assert on_instance_device(spread, "MODEL", 0) == spread
    assert on_instance_device(spread, "CPU", 0).device == "cpu"
    placed = on_instance_device(together, "GPU", 3)
    assert (placed.device, placed.rank_devices) == ("cuda", {0: 3, 1: 3})
    assert on_instance_device(parse_config({"model": "m"}), "GPU", 2).device_of(0) == 2
    with pytest.raises(ConfigError, match="KIND_MODEL"):
        on_instance_device(spread, "GPU", 0)
    with pytest.raises(ConfigError, match="device: cpu"):
        on_instance_device(parse_config({"model": "m", "device": "cpu"}), "GPU", 0)


@pytest.mark.slow
@pytest.mark.parametrize("repository", distinct_repositories())
def test_two_models_side_by_side_answer_a_spoken_question(tmp_path, repository):
    """The shipped ensemble, with real weights. eSpeak NG spoke the question."""
    question = ROOT / "integrations" / "triton" / "question.ogg"
    with triton_server(shutil.copytree(repository, tmp_path / "models")) as server:
        server.load("whisper", "smollm2")
        server.control("load", "spoken_question").raise_for_status()
        heard, answer = server.example("spoken_question", "spoken_question", question).split(
            "\n", 1
        )
        assert words(heard) == words("Heard: What is the capital of France?")
        assert "Paris" in answer

        timed = {"audio": question.read_bytes(), "return_metadata": True}
        timed["sampling_parameters"] = {"timestamps": ["word"]}
        found = json.loads(server.infer("whisper_unary", timed)["metadata"][0])
        assert (found["language"], len(found["words"])) == ("en", 6)

        def answered():
            return server.scrape().by("requests_total", "model") == {"whisper": 2, "smollm2": 1}

        server.wait_for(answered, 10)
