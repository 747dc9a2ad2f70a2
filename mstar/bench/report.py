"""A benchmark's result, on the screen and as a file."""

import contextlib
import json
import os
import platform
import subprocess
from importlib import metadata
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

from mstar import __version__

_PACKAGES = ("torch", "transformers", "triton", "flashinfer-python")


def describe_run(command: str, commit: str | None) -> dict[str, Any]:
    versions = {"python": platform.python_version(), "mstar": __version__}
    for package in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    card = _first_line("nvidia-smi", "--query-gpu=name", "--format=csv,noheader")
    source = str(Path(__file__).parent)
    return {
        "format": 1,
        "command": command,
        "card": card or f"{_processor()}, {len(os.sched_getaffinity(0))} cores",
        "versions": versions,
        "commit": commit or _first_line("git", "-C", source, "rev-parse", "--short=12", "HEAD"),
    }


def save(path: Path, result: dict[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(result, indent=2) + "\n")


def print_rows(rows: list[dict[str, Any]]) -> None:
    table = Table(
        "Open", "Tokens/s", "First token, ms", "Between, ms", "Share", "Baseline tokens/s"
    )
    for row in rows:
        baseline = row.get("baseline", {}).get("tokens_per_second")
        table.add_row(
            str(row["concurrency"]),
            f"{row['tokens_per_second']:,.1f}",
            f"{row['first_token_ms']:,.1f}",
            f"{row['between_tokens_ms']:.2f}",
            f"{row['share']:.3f}" if "share" in row else "",
            f"{baseline:,.1f}" if baseline else "",
        )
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
