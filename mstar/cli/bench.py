"""`mstar bench`."""

import argparse
import dataclasses
import importlib.util
import json
import shlex
import sys
from pathlib import Path
from typing import Any

from mstar.errors import StartupError
from mstar.launch import positive

# The flags that only some workloads take. Each workload has its own defaults for them.
_SHAPES = ("prompt_tokens", "output_tokens", "prefix_tokens", "words", "clip_seconds")


def _count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def _counts(text: str) -> list[int]:
    return [_count(entry) for entry in text.split(",")]


def _json_object(text: str) -> dict[str, Any]:
    try:
        return dict(json.loads(text).items())
    except (ValueError, AttributeError):
        raise argparse.ArgumentTypeError("must be a JSON object") from None


def add_flags(parser: argparse.ArgumentParser) -> None:
    flag = parser.add_argument
    flag("--url", default="http://localhost:8000", help="the server (default: %(default)s)")
    flag(
        "--workload",
        choices=("completions", "speech", "transcription"),
        default="completions",
        help="which route to measure (default: %(default)s)",
    )
    flag("--concurrency", type=_counts, default="1,8", help="open requests (default: 1,8)")
    flag(
        "--output-tokens",
        type=_count,
        help="the length of each reply (default: 128; transcription: 100; speech: its own)",
    )
    flag("--prompt-tokens", type=_count, help="completions: each prompt's length (default: 128)")
    flag("--prefix-tokens", type=int, help="completions: how much of each prompt is shared")
    flag("--words", type=_count, help="speech: the length of each text (default: 25)")
    flag("--clip-seconds", type=positive, help="transcription: each clip's length (default: 30)")
    flag("--options", type=_json_object, default={}, help="further fields of each request, as JSON")
    flag("--adapters", action="store_true", help="spread the requests over the LoRA adapters")
    flag("--rounds", type=_count, default=2, help="requests per connection in a run (default: 2)")
    flag("--runs", type=_count, default=3, help="runs, of which the median counts (default: 3)")
    flag("--checkpoint", help="completions: the model's folder or id; on a GPU, adds the floor")
    flag(
        "--baseline",
        choices=("batched", "sequential"),
        help="also measure transformers on --checkpoint, in batches or one request at a time",
    )
    flag("--output", type=Path, help="a JSON file for the result")
    flag("--commit", help="the commit to record, where git cannot tell")
    parser.set_defaults(run=run, log_level="INFO")


async def run(arguments: argparse.Namespace) -> int:
    if importlib.util.find_spec("aiohttp") is None:
        raise StartupError("mstar bench needs aiohttp: run 'mstar install bench'")
    if arguments.baseline and not arguments.checkpoint:
        raise StartupError("--baseline needs --checkpoint")
    if arguments.checkpoint and arguments.workload != "completions":
        raise StartupError(f"--workload {arguments.workload} takes no --checkpoint")
    for name in ("options", "adapters"):
        if arguments.baseline and getattr(arguments, name):
            raise StartupError(f"--{name} cannot go with --baseline, which would run without them")
    from mstar.bench.measure import WORKLOADS, measure
    from mstar.bench.report import describe_run, print_rows, save

    kind = WORKLOADS[arguments.workload]
    shape = {name: value for name in _SHAPES if (value := getattr(arguments, name)) is not None}
    for name in sorted(shape.keys() - {field.name for field in dataclasses.fields(kind)}):
        raise StartupError(f"--workload {arguments.workload} takes no --{name.replace('_', '-')}")
    workload = kind(
        rounds=arguments.rounds, runs=arguments.runs, options=arguments.options, **shape
    )
    figures = await measure(
        arguments.url,
        workload,
        arguments.concurrency,
        arguments.checkpoint,
        arguments.baseline,
        arguments.adapters,
    )
    print_rows(figures["rows"])
    if arguments.output:
        command = shlex.join(["mstar", *sys.argv[1:]])
        save(arguments.output, describe_run(command, arguments.commit) | figures)
    return 0
