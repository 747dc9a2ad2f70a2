"""`make test-install`: agent and voice frameworks with their default settings and our base URL.

Each runs its script in frameworks/ from an environment of its own.
"""

import contextlib
import json
import os
import subprocess
import venv
from pathlib import Path

import httpx
import pytest

from tests.install.outside import Outside
from tests.support.checkpoints import WHISPER
from tests.support.samples import recording, words
from tests.support.servers import serving
from tests.support.speech import espeak
from tests.toys import scripted, speaker

pytestmark = pytest.mark.timeout(1800)

PACKAGES = {
    "agents": ["openai-agents==0.30.*"],
    "langchain": ["langchain==1.7.*", "langchain-openai==1.8.*"],
    "litellm": ["litellm==1.115.*"],
    "livekit": ["livekit-agents==1.8.*", "livekit-plugins-openai==1.8.*"],
    "pipecat": ["pipecat-ai[openai]==1.15.*"],
}
# Their telemetry and downloads.
OFFLINE = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "HF_HUB_OFFLINE": "1",
}
SCRIPTS = Path(__file__).with_name("frameworks")
REPORT = "It is 7 degrees in Oslo."


@pytest.fixture(scope="module")
def urls(tmp_path_factory):
    folder = scripted.write_checkpoint(tmp_path_factory.mktemp("scripted"))
    agent = {"model": "tests.toys.scripted:Scripted", "weights": str(folder)}
    servers = {
        "LLM": (agent, []),
        "SHORT_LLM": (agent, ["--max-model-len", "256"]),
        "STT": ({"model": "whisper", "weights": WHISPER}, []),
        "TTS": ({"model": "tests.toys.speaker:Speaker", "weights": "tiny"}, []),
    }
    found = {}
    with contextlib.ExitStack() as stack:
        for name, (config, flags) in servers.items():
            (path := folder / f"{name}.yaml").write_text(json.dumps(config))
            env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
            server = stack.enter_context(serving("--config", path, *flags, env=env))
            found[f"{name}_URL"] = f"{server.url}/v1"
        yield found


@pytest.fixture(scope="module")
def speech():
    return recording(espeak("The weather is very nice today.", "en-us"))


@pytest.fixture
def run(urls, speech, tmp_path):
    """MSTAR_TEST_ENVIRONMENTS names a folder in which the environments are kept between runs."""

    def run(framework):
        prefix = Path(os.environ.get("MSTAR_TEST_ENVIRONMENTS", tmp_path), framework)
        if not prefix.exists():
            venv.create(prefix, with_pip=True)
            Outside(prefix).run("pip", "install", "--no-compile", *PACKAGES[framework])
        (tmp_path / "speech.wav").write_bytes(speech)
        given = urls | {"OPENAI_BASE_URL": urls["LLM_URL"], "OPENAI_API_KEY": "none"}
        done = subprocess.run(
            [prefix / "bin/python", SCRIPTS / f"with_{framework}.py"],
            cwd=tmp_path,
            env={"PATH": os.defpath, "HOME": str(tmp_path)} | OFFLINE | given,
            capture_output=True,
            text=True,
            check=False,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return json.loads(done.stdout.splitlines()[-1])

    return run


def test_the_agents_sdk_in_both_its_modes(run):
    expected = {"answer": REPORT, "streamed": REPORT, "typed": scripted.FORECAST}
    expected |= {"next_turn": REPORT, "thoughts": 1}
    assert run("agents") == {"responses": expected, "chat_completions": expected}


def test_langchain(run):
    expected = {"agent": REPORT, "streamed": scripted.GREETING, "overflows": True}
    expected |= dict.fromkeys(["json_schema", "function_calling"], scripted.FORECAST)
    assert run("langchain") == {"chat": expected, "responses": expected}


def test_litellm(run):
    expected = {"answer": REPORT, "streamed": scripted.GREETING, "typed": scripted.FORECAST}
    expected |= {"overflows": True, "fallback": scripted.GREETING, "responses": scripted.GREETING}
    assert run("litellm") == {"openai": expected, "hosted_vllm": expected}


@pytest.mark.parametrize("framework", ["livekit", "pipecat"])
def test_voice_frameworks(run, urls, speech, framework):
    found, upload = run(framework), {"files": {"file": speech}, "data": {"language": "en"}}
    # whisper-tiny mishears synthetic speech, so the reference is what a plain request gets.
    plain = httpx.post(f"{urls['STT_URL']}/audio/transcriptions", **upload, timeout=120).json()
    assert "today" in words(plain["text"])
    assert list(map(words, found["heard"])) == [words(plain["text"])] * 3
    assert (found["said"], found["called"]) == (scripted.GREETING, scripted.WEATHER)
    seconds = len("Hello.") * speaker.LETTER / speaker.RATE
    assert found["spoken_seconds"] == pytest.approx([seconds, seconds], abs=0.15)
