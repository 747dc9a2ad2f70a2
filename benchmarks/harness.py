"""What the scripts here share: their flags, their servers and their result files."""

import argparse
import contextlib
import os
import shlex
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from mstar.bench.report import describe_run, gpu_name, print_rows, save
from mstar.errors import StartupError

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "benchmarks" / "results"


def parser_for(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    flag = parser.add_argument
    flag("--weights", help="such as 'tiny', to try the script out")
    flag("--output", type=Path, help="the JSON file to write (default: in benchmarks/results)")
    flag("--commit", help="the commit to record (default: from git)")
    return parser


def counts(text: str) -> list[int]:
    return [int(entry) for entry in text.split(",")]


class Result:
    """Saved after every row, so that a run which is cut short keeps what it has."""

    def __init__(self, name: str, arguments: argparse.Namespace, **described: Any) -> None:
        if arguments.output is None and (arguments.weights or not gpu_name()):
            raise StartupError(
                "the performance page takes only runs on a GPU with the script's own weights; "
                "give --output"
            )
        script = f"benchmarks.{Path(sys.argv[0]).stem}"
        command = shlex.join(["python", "-m", script, *sys.argv[1:]])
        self._path = arguments.output or RESULTS / f"{name}.json"
        self.rows: list[dict[str, Any]] = []
        self.content = describe_run(command, arguments.commit) | described | {"rows": self.rows}

    def add(self, *rows: dict[str, Any]) -> None:
        self.rows += rows
        self.save()

    def save(self) -> None:
        save(self._path, self.content)
        print_rows(self.rows)


@contextlib.contextmanager
def serving(
    config: str, weights: str | None, *flags: str, variables: Mapping[str, str] | None = None
) -> Iterator[str]:
    """The address of a standalone server on loopback, once it is ready."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "mstar.cli", "serve", *flags]
    command += ["--host", "127.0.0.1", "--port", str(port)]
    command += ["--weights", weights] if weights else []
    options = {"text": True, "env": {**os.environ, **(variables or {})}, "cwd": ROOT}
    with (
        _runnable(ROOT / config) as path,
        subprocess.Popen([*command, "--config", path], stdout=subprocess.PIPE, **options) as server,
    ):
        try:
            if not any("is ready at" in line for line in server.stdout):
                raise StartupError(f"the server for {config} did not start")
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()
            server.communicate()


@contextlib.contextmanager
def _runnable(config: Path) -> Iterator[str]:
    """A trial on a CPU gets a copy of the config without MPS."""
    content = yaml.safe_load(config.read_text())
    if gpu_name() or not content.pop("mps", False):
        yield str(config)
        return
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as copy:
        yaml.safe_dump(content, copy)
        copy.flush()
        yield copy.name
