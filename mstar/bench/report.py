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
from rich.table import Column, Table

from mstar import __version__

_PACKAGES = ("torch", "transformers", "triton", "flashinfer-python")
# A column appears when a result's rows have its key.
_COLUMNS = {
    "work": ("Work", "{}"),
    "layout": ("Layout", "{}"),
    "precision": ("Weights", "{}"),
    "route": ("Route", "{}"),
    "level": ("Level", "-O{}"),
    "concurrency": ("Open requests", "{}"),
    "tokens_per_second": ("Tokens/s", "{:,.1f}"),
    "gain": ("Times bfloat16", "{:.2f}"),
    "with_metrics": ("With metrics", "{:,.1f}"),
    "cost": ("Cost", "{:.1%}"),
    "spread": ("Spread", "{:.1%}"),
    "first_token_ms": ("First token, ms", "{:,.1f}"),
    "unshared_first_token_ms": ("With nothing shared, ms", "{:,.1f}"),
    "between_tokens_ms": ("Between tokens, ms", "{:.2f}"),
    "tokens_per_event": ("Tokens per event", "{:.2f}"),
    "slow_gap_ms": ("At p99, ms", "{:.1f}"),
    "idle": ("GPU idle", "{:.1%}"),
    "long_prompts": ("Long prompts read", "{}"),
    "requests_per_second": ("Requests/s", "{:,.1f}"),
    "chunks_per_second": ("Chunks/s", "{:,.1f}"),
    "chunk_ms": ("Median, ms", "{:,.1f}"),
    "slow_chunk_ms": ("95th percentile, ms", "{:,.1f}"),
    "floor_ms": ("Floor, ms", "{:.2f}"),
    "picture_seconds": ("Picture, s", "{:.2f}"),
    "floor_seconds": ("Floor, s", "{:.2f}"),
    "share": ("Share", "{:.3f}"),
    "times_real_time": ("Times real time", "{:,.0f}"),
    "reply_ms": ("Reply, ms", "{:,.0f}"),
    "audio_seconds_per_second": ("Audio s/s", "{:,.1f}"),
    "first_audio_ms": ("First audio, ms", "{:,.0f}"),
    "never_dry": ("Never dry", "{:.0%}"),
    "on_time": ("On time", "{:.2%}"),
    "frame_ms": ("Frame, ms", "{:,.0f}"),
    "frame_p99_ms": ("Frame at p99, ms", "{:,.0f}"),
    "utterance_seconds": ("Utterance, s", "{:.1f}"),
    "cold_seconds": ("Cold start, s", "{:,.1f}"),
    "warm_seconds": ("Warm start, s", "{:,.1f}"),
    "baseline.tokens_per_second": ("Baseline, tokens/s", "{:,.1f}"),
    "baseline.times_real_time": ("Baseline, times real time", "{:,.0f}"),
    "baseline.audio_seconds_per_second": ("Baseline, audio s/s", "{:,.1f}"),
    "baseline.requests_per_second": ("Baseline, requests/s", "{:,.1f}"),
    "baseline.setting": ("Its setting", "{}"),
    "speedup": ("Times the baseline", "{:.2f}"),
}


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
