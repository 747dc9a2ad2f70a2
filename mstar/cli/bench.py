"""`mstar bench`."""

import argparse
import importlib.util
import shlex
import sys
from pathlib import Path

from mstar.errors import StartupError


def _count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def _counts(text: str) -> list[int]:
    return [_count(entry) for entry in text.split(",")]


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.formatter_class = argparse.ArgumentDefaultsHelpFormatter
    flag = parser.add_argument
    flag("--url", default="http://localhost:8000", help="a server with /v1/completions")
    flag("--concurrency", type=_counts, default="1,8", help="a comma list of open requests")
    flag("--prompt-tokens", type=_count, default=128, help="the length of each prompt")
    flag("--output-tokens", type=_count, default=128, help="the length of each reply")
    flag("--prefix-tokens", type=int, default=0, help="how much of each prompt is shared")
    flag("--rounds", type=_count, default=2, help="requests per open connection in a run")
    flag("--runs", type=_count, default=3, help="runs, of which the median is reported")
    flag("--checkpoint", help="the served model's folder or id; on a GPU, adds the memory floor")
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
        raise StartupError("mstar bench needs aiohttp: pip install '.[bench]' in the checkout")
    if arguments.baseline and not arguments.checkpoint:
        raise StartupError("--baseline needs --checkpoint")
    if arguments.output_tokens < 2:
        raise StartupError("--output-tokens must be at least 2, to time the gap between tokens")
    if not 0 <= arguments.prefix_tokens <= arguments.prompt_tokens:
        raise StartupError("--prefix-tokens must be between 0 and --prompt-tokens")
    from mstar.bench.measure import measure
    from mstar.bench.report import describe_run, print_rows, save
    from mstar.bench.workload import Workload

    workload = Workload(
        arguments.prompt_tokens,
        arguments.output_tokens,
        arguments.rounds,
        arguments.runs,
        arguments.prefix_tokens,
    )
    figures = await measure(
        arguments.url, workload, arguments.concurrency, arguments.checkpoint, arguments.baseline
    )
    print_rows(figures["rows"])
    if arguments.output:
        command = shlex.join(["mstar", *sys.argv[1:]])
        save(arguments.output, describe_run(command, arguments.commit) | figures)
    return 0
