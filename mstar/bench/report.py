"""A benchmark's result, on the screen and as a file."""

import contextlib
import json
import os
import platform
import subprocess
from importlib import metadata
from pathlib import Path
from typing import Any

import yaml
from rich.console import Console
from rich.table import Column, Table

from mstar import __version__

_PACKAGES = ("torch", "transformers", "triton", "flashinfer-python")
_COLUMNS = yaml.safe_load(Path(__file__).with_name("columns.yaml").read_text())


def gpu_name() -> str | None:
    return _first_line("nvidia-smi", "--query-gpu=name", "--format=csv,noheader")


def describe_run(command: str, commit: str | None) -> dict[str, Any]:
    versions = {"python": platform.python_version(), "mstar": __version__}
    for package in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    source = str(Path(__file__).parent)
    return {
        "format": 1,
        "command": command,
        "card": gpu_name() or f"{_processor()}, {len(os.sched_getaffinity(0))} cores",
        "versions": versions,
        "commit": commit or _first_line("git", "-C", source, "rev-parse", "--short=12", "HEAD"),
    }


def save(path: Path, result: dict[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(result, indent=2) + "\n")


def tabulate(rows: list[dict[str, Any]]) -> list[list[str]]:
    """The titles, and then each row's cells."""
    flat = [row | {f"baseline.{k}": v for k, v in row.get("baseline", {}).items()} for row in rows]
    shown = {key: column for key, column in _COLUMNS.items() if any(key in row for row in flat)}
    return [
        [title for title, _ in shown.values()],
        *(
            [form.format(r[key]) if key in r else "" for key, (_, form) in shown.items()]
            for r in flat
        ),
    ]


def print_rows(rows: list[dict[str, Any]]) -> None:
    """A line for each figure, since a terminal is too narrow for a column each."""
    heading, *lines = zip(*tabulate(rows), strict=True)
    table = Table(heading[0], *(Column(cell, justify="right") for cell in heading[1:]))
    for cells in lines:
        table.add_row(*cells)
    Console().print(table)


def _processor() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())


def _first_line(*command: str) -> str | None:
    try:
        output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return None
    return output.partition("\n")[0] or None
