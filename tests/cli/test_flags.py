"""The operator's flags on a real server, and the examples in the operator's pages."""

import os
import shlex
import subprocess
from pathlib import Path

import httpx
import pytest
import yaml

from mstar.cli.main import build_parser
from mstar.config.tuning import with_environment
from mstar.engine import parse_config
from mstar.errors import ConfigError
from mstar.launch import resolve_launch
from tests.conftest import ROOT
from tests.support.manual import example_commands, examples
from tests.support.servers import serving


def run_against(server, script):
    script = script.replace("localhost:8000", f"127.0.0.1:{server.port}")
    command = ["bash", "-e", "-o", "pipefail", "-c", script]
    return subprocess.run(command, capture_output=True, text=True, check=True, cwd=ROOT).stdout


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("f")


@pytest.fixture(scope="module")
def server(folder):
    """Started as the metrics page says, on a config made of the config page's examples."""
    config = {"weights": "tiny"}
    for block in examples("reference/config.md", "yaml"):
        config |= yaml.safe_load(block.replace("docs/", f"{ROOT}/docs/"))
    (folder / "c.yaml").write_text(yaml.dump(config))
    flags = shlex.split(examples("reference/metrics.md", "bash")[0])[3:]
    flags += ["--gpus", "1, 0", "-O2", "--enable-nvtx", "--config", folder / "c.yaml"]
    flags += ["--socket-path-prefix", folder / "s", "--upload-dir", folder / "uploads"]
    env = os.environ | {"XDG_CACHE_HOME": str(folder), "MSTAR_STEP_THREAD_CORE": "off"}
    env = {name: value for name, value in env.items() if not name.endswith("_CACHE_DIR")}
    with serving(*flags, env=env) as server:
        yield server
    assert not (folder / "s").exists()


@pytest.mark.slow
def test_the_metrics_and_http_examples_run(server):
    assert '"success",output_modalities="text",served_model_name="smolvlm"} 1.0' in run_against(
        server, examples("reference/metrics.md", "bash")[1]
    )
    assert server.wait_for(lambda: " Request profile: " in server.log(), 10)
    for script in examples("reference/http-api.md", "bash"):
        expected = '"prompt":' if "/detokenize" in script else '"finish_reason"'
        assert expected in run_against(server, script)


@pytest.mark.slow
def test_the_flags_reach_the_workers(server, folder):
    for worker in server.workers():
        assert worker.environ()["CUDA_VISIBLE_DEVICES"] == "1,0"
        assert worker.environ()["TRITON_CACHE_DIR"] == f"{folder}/mstar/torchinductor/triton"
        assert Path(worker.cmdline()[-2]).is_relative_to(folder / "s")
    assert "skipped" not in server.log()
    assert "-O2 changes nothing" in server.log()
    assert "--enable-nvtx changes nothing" in server.log()


@pytest.mark.slow
def test_a_large_upload_waits_in_the_upload_folder_and_leaves_nothing(server, folder):
    def spooled():
        descriptors = Path(f"/proc/{server.process.pid}/fd").iterdir()
        return [fd for fd in descriptors if str(fd.resolve()).startswith(f"{folder}/uploads/")]

    def body():
        yield b'--b\r\nContent-Disposition: form-data; name="files"; filename="a.png"\r\n\r\n'
        yield bytes(2 << 20)
        server.wait_for(spooled, 10)

    kind = {"content-type": "multipart/form-data; boundary=b"}
    reply = httpx.post(f"{server.url}/generate", content=body(), headers=kind)
    assert (reply.status_code, "cut short" in reply.text) == (400, True)
    server.wait_for(lambda: not spooled(), 10)
    assert list((folder / "uploads").iterdir()) == []


def test_the_command_examples_name_real_models(monkeypatch):
    monkeypatch.chdir(ROOT)
    commands = [
        *(words[1:] for words in example_commands("mstar ")),
        *(["serve", *words[1:]] for words in example_commands("mstar-serve")),
    ]
    parsed = [build_parser().parse_args(command) for command in commands]
    served = [resolve_launch(a).config.model for a in parsed if hasattr(a, "frontend")]
    assert served == ["smolvlm", "llama", "whisper", "smolvlm"]


def test_the_compile_level_comes_from_the_flag_the_config_or_the_environment(monkeypatch):
    def level(*flags):
        arguments = build_parser().parse_args(["serve", "llama", *flags])
        return with_environment(resolve_launch(arguments).config).compile_level

    assert level() == 1
    monkeypatch.setenv("MSTAR_COMPILE_LEVEL", "2")
    assert (level(), level("-O0"), level("--compile-level", "1")) == (2, 0, 1)
    assert with_environment(parse_config({"model": "a", "compile_level": 0})).compile_level == 0
    monkeypatch.setenv("MSTAR_COMPILE_LEVEL", "fast")
    with pytest.raises(ConfigError, match="0, 1 or 2"):
        level()


@pytest.mark.parametrize("gpus", ["", "0,0", "a", "0,,1", "-1"])
def test_a_bad_list_of_gpus_is_refused(gpus, capsys):
    with pytest.raises(SystemExit):
        build_parser().parse_args(["serve", "llama", f"--gpus={gpus}"])
    assert "as in 0 or 0,1,2" in capsys.readouterr().err
