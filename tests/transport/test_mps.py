import asyncio
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from mstar.engine.workers.mps import PROGRAM, Mps
from mstar.errors import StartupError
from mstar.protocol import Media
from tests.support.engines import engine_for, reply_to, wait_until_idle
from tests.support.samples import recording, tone
from tests.support.servers import is_gone, running, wait_for

# Like the real one, the daemon is slow to answer and starts a server of its own.
FAKE = """#!/bin/sh
cd "$CUDA_MPS_PIPE_DIRECTORY" || exit 1
if [ "$1" = -f ]; then
    sleep 600 &
    sleep 0.3
    echo $$ $! > pids && mv pids control
    wait
fi
read -r daemon server < control || exit 1
read -r command
echo "$command" >> "$(dirname "$0")/commands"
[ "$command" != quit ] || kill "$daemon"
"""
pytestmark = pytest.mark.slow

CONDUCTOR = """
import asyncio
from mstar.engine.workers.mps import Mps

async def main():
    print((await Mps(print).start())["CUDA_MPS_PIPE_DIRECTORY"], flush=True)
    await asyncio.Event().wait()

asyncio.run(main())
"""


@pytest.fixture
def program(tmp_path, monkeypatch):
    path = tmp_path / PROGRAM
    path.write_text(FAKE)
    path.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    return path


def daemon_and_server(folder):
    return [psutil.Process(int(pid)) for pid in (folder / "control").read_text().split()]


def folder_of(engine):
    environments = [psutil.Process(pid).environ() for pid in engine.worker_pids.values()]
    [folder] = {environment["CUDA_MPS_PIPE_DIRECTORY"] for environment in environments}
    return Path(folder)


def assert_all_goes(folder, processes):
    wait_for(lambda: all(map(is_gone, processes)) and not folder.exists(), 5)


async def test_workers_are_clients_of_a_daemon_that_quits_at_shutdown(program, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,2")
    async with engine_for("llama", "tiny", mps=True) as engine:
        folder = folder_of(engine)
        processes = daemon_and_server(folder)
        assert folder.stat().st_mode & 0o077 == 0
        seeing = [processes[0], psutil.Process(engine.worker_pids[0])]
        assert [p.environ()["CUDA_VISIBLE_DEVICES"] for p in seeing] == ["5,2", "0,1"]
    assert is_gone(processes[0])
    assert program.with_name("commands").read_text().split()[-1] == "quit"
    assert_all_goes(folder, processes)


def test_the_daemon_does_not_outlive_a_killed_conductor(program):
    with running([sys.executable, "-c", CONDUCTOR]) as conductor:
        folder = Path(conductor.wait_for(conductor.log, 60).strip())
        processes = [*daemon_and_server(folder), *conductor.family()]
        conductor.process.kill()
        assert_all_goes(folder, processes)


@pytest.mark.parametrize("victim", ["daemon", "keeper"])
async def test_the_daemons_death_is_reported(program, victim):
    reasons = asyncio.Queue()
    mps = Mps(reasons.put_nowait)
    folder = Path((await mps.start())["CUDA_MPS_PIPE_DIRECTORY"])
    processes = daemon_and_server(folder)
    (processes[0] if victim == "daemon" else processes[0].parent()).kill()
    assert await asyncio.wait_for(reasons.get(), 15) == "the MPS daemon exited"
    assert_all_goes(folder, processes)
    await mps.stop()


async def test_a_missing_or_failing_program_stops_start_up(program, monkeypatch):
    program.write_text("#!/bin/sh\necho no driver; exit 1\n")
    with pytest.raises(StartupError, match=r"did not start \(no driver\)"):
        await engine_for("llama", "tiny", mps=True).start()
    program.unlink()
    monkeypatch.setenv("PATH", str(program.parent))
    with pytest.raises(StartupError, match=f"needs {PROGRAM}"):
        await engine_for("llama", "tiny", mps=True).start()


def clients_of(folder):
    def ask(command):
        env = os.environ | {"CUDA_MPS_PIPE_DIRECTORY": str(folder)}
        return subprocess.check_output([PROGRAM], input=f"{command}\n", env=env, text=True).split()

    return [pid for server in ask("get_server_list") for pid in ask(f"get_client_list {server}")]


@pytest.mark.gpu
async def test_whisper_split_runs_under_the_real_daemon():
    clip = Media("audio", recording(tone()))
    asked = {"language": "en", "max_output_tokens": 8, "ignore_eos": True}
    settings = {"device": "cuda", "dtype": "float32"}
    async with engine_for("whisper", "tiny", **settings) as engine:
        expected = await reply_to(engine, clip, **asked)
    layout = ["decoder", "audio_encoder"]
    async with engine_for("whisper", "tiny", layout, mps=True, **settings) as engine:
        assert (await reply_to(engine, clip, **asked)).token_ids == expected.token_ids
        await wait_until_idle(engine)
        folder = folder_of(engine)
        assert len(clients_of(folder)) == 2
        processes = psutil.Process().children(recursive=True)
        processes = [process for process in processes if process.name().startswith("nvidia-cuda")]
        assert processes
    assert_all_goes(folder, processes)
