"""What users of release 0.1.0 wrote or stored still works. Never edit the copies in 0.1.0/.

tests/integrations/test_triton_repository.py serves its model repository with real weights.
"""

import asyncio
import contextlib
import functools
import importlib.util
import json
import pkgutil
import re
import shlex
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest
import soundfile
import yaml

from mstar.bench.report import tabulate
from mstar.cli.main import build_parser
from mstar.deployment import Deployment
from mstar.engine import Engine, Telemetry, load_config, parse_config
from mstar.graph import Checkpoint, Media
from mstar.launch import resolve_launch
from mstar.registry import find_family
from tests.model.qwen3_omni.oracle import film
from tests.support.engines import chunks_of, engine_for, reply_to
from tests.support.http import client_of
from tests.support.samples import circle, encoded, recording, tone

RELEASE = Path(__file__).with_name("0.1.0")
EXAMPLES = yaml.safe_load((RELEASE / "examples.yaml").read_text())
NAMES = yaml.safe_load((RELEASE / "names.yaml").read_text())
EVERY_KEY = list(yaml.safe_load_all((RELEASE / "every_key.yaml").read_text()))
# CHANGELOG.md gives the upgrade step for each.
RENAMED = {("mstar.layers", "CentredNorm"): "GemmaRMSNorm"}


@pytest.fixture(scope="module")
def deploy(tmp_path_factory):
    """Places a config's nodes and checks its resources, at the family's published sizes."""

    @functools.cache
    def checkpoint_of(model, tiny):
        checkpoint = Checkpoint(tmp_path_factory.mktemp(model), random=True)
        find_family(model).write_configs(checkpoint, tiny=tiny)
        return checkpoint

    # Weights other than the default are not at hand, so tiny ones stand in for them.
    return lambda config: Deployment(config, checkpoint_of(config.model, bool(config.weights)))


def test_the_shipped_configs_deploy(deploy):
    paths = [*RELEASE.glob("configs/*.yaml"), *RELEASE.glob("model_repository/*/mstar.yaml")]
    assert len(paths) == 45
    for path in paths:
        config = load_config(path)
        ranks = {rank for group in config.node_groups for rank in group.ranks}
        assert set(deploy(config).placement.ranks) == (ranks or {0}), path


def test_the_configs_of_the_docs_deploy(deploy):
    for page, blocks in EXAMPLES.items():
        model = "qwen3_5" if page == "models/qwen3-5" else "smolvlm"
        for block in blocks.get("yaml", []):
            assert deploy(parse_config({"model": model} | yaml.safe_load(block))).placement.ranks
    assert deploy(parse_config(EVERY_KEY[2])).placement.experts["LLM"].parallel == "ep"


async def test_configs_with_every_documented_key_serve():
    async with Engine(parse_config(EVERY_KEY[0])) as engine:
        reply = await reply_to(engine, "Hello", max_output_tokens=3, ignore_eos=True)
    assert len(reply.token_ids) == 3
    async with engine_for(**EVERY_KEY[1]) as engine:
        chunks = await chunks_of(engine, Media("audio", recording(tone(0.4))), outputs=["audio"])
    assert any(chunk.data for chunk in chunks)


@pytest.mark.parametrize("owner", NAMES["imports"])
def test_the_public_names_exist(owner):
    found = pkgutil.resolve_name(owner)
    names = [RENAMED.get((owner, name), name) for name in NAMES["imports"][owner]]
    assert [name for name in names if not hasattr(found, name)] == []


def test_the_commands_are_understood(monkeypatch):
    monkeypatch.chdir(RELEASE)
    commands = build_parser()._subparsers._group_actions[0].choices.values()
    flags = {flag for c in commands for action in c._actions for flag in action.option_strings}
    assert set(NAMES["flags"]) <= flags
    script = "".join(block for blocks in EXAMPLES.values() for block in blocks.get("bash", []))
    for line in re.findall("^mstar (.+)", script, re.M):
        arguments = build_parser().parse_args(words := shlex.split(line, comments=True))
        # A name with a slash would be looked up on the hub, and gpt2 is not installed.
        if words[0] == "serve" and not re.search("/|gpt2", words[1]):
            assert find_family(resolve_launch(arguments).config.model)
    assert importlib.util.find_spec("mstar.integrations.dynamo.__main__")
    assert importlib.util.find_spec("mstar.model.nemotron_duplex.realtime_api")


def test_a_stored_benchmark_result_is_read():
    assert tabulate(json.loads((RELEASE / "benchmark.json").read_text())["rows"]) == [
        ["Layout", "Open requests", "Times real time"],
        ["colocated", "32", "2,353"],
        ["split", "32", "2,464"],
    ]


async def test_the_example_models_serve(tmp_path, monkeypatch):
    (tmp_path / "released_parrot.py").write_text(EXAMPLES["adding-a-model"]["python"][0])
    package = tomllib.loads((RELEASE / "examples/gpt2/pyproject.toml").read_text())
    module, family = package["project"]["entry-points"]["mstar.models"]["gpt2"].split(":")
    shutil.copy(RELEASE / f"examples/gpt2/{module}.py", tmp_path / "released_gpt2.py")
    monkeypatch.syspath_prepend(tmp_path)
    for model in ("released_parrot:Parrot", f"released_gpt2:{family}"):
        async with engine_for(model, "tiny") as engine:
            reply = await reply_to(engine, raw="Hello", max_output_tokens=6, ignore_eos=True)
        assert (len(reply.token_ids), reply.finish_reason) == (6, "length")


async def test_the_engine_can_be_embedded(capsys):
    await asyncio.to_thread(exec, EXAMPLES["python-api"]["python"][0], {})
    assert "completion_tokens=8" in capsys.readouterr().out


@pytest.fixture
def files(tmp_path, monkeypatch):
    """A working folder with the files that the examples name."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "docs").mkdir()
    for name in ("circle.png", "docs/circle.png", "base.png", "wrist.png"):
        (tmp_path / name).write_bytes(encoded(circle()))
    for name in ("speech.wav", "talk.mp3"):
        soundfile.write(tmp_path / name, tone(1), 16_000)
    return tmp_path


class Server:
    """Runs examples with nothing changed but the address."""

    def __init__(self, port):
        self._address = f"127.0.0.1:{port}"
        self._port = port

    async def python(self, page, *numbers):
        code = "".join(EXAMPLES[page]["python"][number] for number in numbers)
        code = code.replace("MStarClient()", 'MStarClient("http://localhost:8000")')
        code = code.replace('"localhost", 8000', f'"127.0.0.1", {self._port}')
        printed = []
        names = {"print": lambda *values, **_: printed.append(" ".join(map(str, values)))}
        await asyncio.to_thread(exec, code.replace("localhost:8000", self._address), names)
        for name in {"client", "policy"} & names.keys():
            await asyncio.to_thread(getattr(names[name], "_ws", names[name]).close)
        return "\n".join(printed), names

    async def curl(self, page, number):
        script = re.sub("^mstar .*", "", EXAMPLES[page]["bash"][number], flags=re.M)
        script = script.replace("localhost:8000", self._address).replace("curl ", "curl -fs ")
        command = ["bash", "-e", "-o", "pipefail", "-c", script]
        return await asyncio.to_thread(subprocess.check_output, command, text=True)


@contextlib.asynccontextmanager
async def served(model, weights="tiny", **config):
    async with engine_for(model, weights, **config) as engine, client_of(engine) as http:
        yield Server(http.base_url.port)


async def test_the_text_examples_run(files):
    async with served("smolvlm", telemetry=Telemetry(metrics=True)) as server:
        assert 'outcome="success"' in await server.curl("metrics", 1)
        assert '"chat.completion"' in await server.curl("README", 1)
        assert '"finish_reason"' in await server.curl("http-api", 0)
        printed, _ = await server.python("sdk", 0, 1, 6, 7)
        assert "completion_tokens" in printed
        assert re.search("400 .* did you mean 'top_k'", printed)
        printed, _ = await server.python("chat", 0)
        assert json.loads(printed)["colour"] in ("red", "green", "blue")


async def test_the_speech_examples_run(files):
    async with served("tests.toys.speaker:Leo") as server:
        for page in ("speech", "models/orpheus"):
            await server.curl(page, 0)
        await server.python("speech", 0)
        for name in ("hello.mp3", "out.mp3", "hello.wav"):
            assert len(soundfile.read(files / name)[0])
        _, names = await server.python("sdk", 0, 2)
        assert names["audio"].seconds > 0


async def test_the_transcription_examples_run(files):
    async with served("whisper", max_seq_len=32) as server:
        assert " --> " in await server.curl("transcription", 0)
        assert "TranscriptionWord" in (await server.python("transcription", 0))[0]
        assert (await server.python("sdk", 0, 3))[1]["transcript"].words


async def test_the_live_examples_run(files):
    async with served("tests.toys.listener:Echo") as server:
        assert "AudioChunk" in (await server.python("live", 2))[0]
        assert (await server.python("live", 1))[1]["reply"]


async def test_the_image_examples_run(files):
    async with served("tests.toys.studio:Painter") as server:
        assert (await server.python("images", 0))[1]["edited"].data[0].b64_json
        assert (await server.python("sdk", 0, 4))[1]["picture"].startswith(b"\x89PNG")


async def test_the_robot_examples_run(files):
    async with served("pi05", model_kwargs={"action_horizon": 15}) as server:
        assert '"action"' in await server.curl("models/pi05", 0)
        assert (await server.python("models/pi05", 0))[0] == "(15, 8)"
        assert (await server.python("sdk", 0, 5))[0] == "(15, 32) float32"


@pytest.mark.slow
async def test_the_world_model_examples_run(files):
    (files / "clip.mp4").write_bytes(film([circle()] * 8, tone(0.8)))
    async with served("vjepa2") as server:
        assert (await server.python("models/vjepa2", 0))[1]["latents"].ndim == 2
        assert (await server.python("models/vjepa2", 1))[1]["latents"].dtype == "float16"
    async with served("vjepa2_ac") as server:
        *steps, plan = (await server.python("models/vjepa2-ac", 0, 1))[0].splitlines()
        assert (len(steps), plan) == (16, "(2, 7)")
