import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import httpx
import pytest
from websockets.sync.client import connect

from mstar.cli.main import build_parser
from mstar.errors import ConfigError
from mstar.launch import resolve_launch
from tests.conftest import ROOT
from tests.support.servers import MSTAR, free_port, is_gone, running, serving, wait_for

pytestmark = pytest.mark.slow

TINY = ("llama", "--weights", "tiny")
ENDLESS = {"prompt": "Hi", "ignore_eos": True, "stream": True}
MSTAR_SERVE = [str(Path(sys.executable).with_name("mstar-serve"))]


def launch_of(*arguments):
    launch = resolve_launch(build_parser().parse_args(["serve", *map(str, arguments)]))
    return launch.name, launch.config.model, launch.config.weights


def test_a_model_can_be_named_in_several_ways(tiny_llama, tmp_path):
    (tmp_path / "config.json").write_text('{"istftnet": {}}')
    assert launch_of(tmp_path)[1] == "kokoro"
    folder, split = tiny_llama[0], ROOT / "configs" / "llama_pd_disaggregated.yaml"
    assert launch_of("qwen3", "--weights", "tiny") == ("qwen3", "qwen3", "tiny")
    assert launch_of("whisper_tiny") == ("whisper_tiny", "whisper", "openai/whisper-tiny")
    assert launch_of("canopylabs/orpheus-3b-0.1-ft")[1] == "orpheus"
    assert launch_of(folder, "--config", split) == (folder.name, "llama", str(folder))
    assert launch_of(folder, "--weights", "random")[2] == f"random:{folder}"
    for arguments, message in [
        (["wisper"], "did you mean 'whisper'"),
        (["./nowhere"], "neither a folder nor"),
        (["whisper", "--config", split], "is for 'llama', not 'whisper'"),
        ([], "name a model"),
    ]:
        with pytest.raises(ConfigError, match=message):
            launch_of(*arguments)


def test_a_misspelt_key_stops_start_up(tmp_path):
    (tmp_path / "bad.yaml").write_text("model: llama\nmax_concurent_requests: 4\n")
    command = [*MSTAR_SERVE, "--config", tmp_path / "bad.yaml", "--host", "127.0.0.1"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 2
    assert result.stderr.endswith("did you mean 'max_concurrent_requests'?\n")
    assert "Traceback" not in result.stderr


def test_the_printed_request_works_and_sigterm_lets_streams_finish(tmp_path):
    (tmp_path / "tiny.yaml").write_text("model: qwen3\nweights: tiny\n")
    env = os.environ | {"MSTAR_API_KEY": "secret"}
    with serving("--config", tmp_path / "tiny.yaml", command=MSTAR_SERVE, env=env) as server:
        assert "secret" not in server.log()
        assert "MSTAR_API_KEY" not in server.workers()[0].environ()
        printed = server.log().partition("Try:")[2]
        reply = subprocess.run(printed, shell=True, capture_output=True, check=True, env=env)
        assert json.loads(reply.stdout)["choices"][0]["message"]["content"]

        body, key = ENDLESS | {"max_tokens": 1000}, {"Authorization": "Bearer secret"}
        asked = {"text": "Hi", "model_kwargs": {"max_output_tokens": 1000, "ignore_eos": True}}
        with (
            connect(f"ws://127.0.0.1:{server.port}/generate/ws", additional_headers=key) as socket,
            httpx.stream(
                "POST", f"{server.url}/v1/completions", json=body, headers=key
            ) as response,
        ):
            socket.send(json.dumps(asked))
            socket.recv()
            family = server.family()
            server.process.terminate()
            assert any("finish" in json.loads(reply) for reply in socket)
            assert b'"finish_reason":"length"' in response.read()
        assert server.process.wait(10) == 0
        assert "leaked" not in server.log()
    assert all(map(is_gone, family))


def test_a_killed_worker_fails_streams_and_health_and_then_the_process():
    with serving(*TINY) as server:
        with httpx.stream("POST", f"{server.url}/v1/completions", json=ENDLESS) as response:
            server.workers()[0].kill()
            killed = time.monotonic()
            assert b"worker 0 was killed" in response.read()
            assert time.monotonic() - killed < 2
        health = httpx.get(f"{server.url}/health")
        assert (health.status_code, "killed" in health.json()["reason"]) == (503, True)
        assert server.process.wait(10) == 1


@pytest.mark.parametrize("moment", ["loading", "serving"])
def test_workers_and_their_files_go_when_the_server_is_killed(moment):
    address = ["--host", "127.0.0.1", "--port", str(free_port())]
    with running([*MSTAR, "serve", *TINY, *address]) as server:
        [worker] = server.wait_for(server.workers)
        folder = Path(worker.cmdline()[-2]).parent
        assert folder.stat().st_mode & 0o077 == 0
        server.wait_for(lambda: moment == "loading" or "is ready at" in server.log())
        server.process.kill()
        wait_for(lambda: is_gone(worker), 5)
        assert not folder.exists()


def ask_as_the_readme_does(server):
    request = re.search(r"```bash\n(curl .*?)```", (ROOT / "README.md").read_text(), re.S)[1]
    command = request.replace("localhost:8000", f"127.0.0.1:{server.port}")
    reply = subprocess.run(command, shell=True, capture_output=True, check=True, cwd=ROOT)
    assert "red circle" in json.loads(reply.stdout)["choices"][0]["message"]["content"].lower()


@pytest.mark.alone
def test_the_readmes_first_request_answers_within_ten_seconds():
    with serving("smolvlm") as server:
        started = time.monotonic()
        ask_as_the_readme_does(server)
        assert time.monotonic() - started < 10


@pytest.mark.gpu
def test_a_gpu_without_the_cuda_toolkit_serves_with_graphs(tmp_path):
    (programs := tmp_path / "bin").mkdir()
    for program in Path("/usr/bin").iterdir():
        if program.name not in ("nvcc", "ninja"):
            (programs / program.name).symlink_to(program)
    # FlashInfer would also look in /usr/local/cuda, and load what it has built before.
    folders = dict.fromkeys(("CUDA_HOME", "CUDA_PATH", "FLASHINFER_WORKSPACE_BASE"), str(tmp_path))
    with serving("smolvlm", env=os.environ | folders | {"PATH": str(programs)}) as server:
        ask_as_the_readme_does(server)
        print(log := server.log())
    assert "Attention runs on Triton kernels" in log
    assert re.search(r"capturing (\d+) of the \1 CUDA graph buckets of LLM", log)
