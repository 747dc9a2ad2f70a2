"""One speech family's target workload in each of its layouts, beside a baseline."""

import argparse
import dataclasses
import json
import os
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.harness import ROOT, Result, parser_for, serving
from mstar.bench.measure import describe, measure
from mstar.bench.speech import Speech
from mstar.bench.transcription import Transcription
from mstar.engine import load_config
from mstar.engine.download import resolve_weights
from mstar.errors import StartupError
from mstar.launch import run_main
from mstar.registry import find_family


@dataclass(frozen=True)
class Target:
    # The names of files in configs/.
    layouts: dict[str, str]
    work: Speech | Transcription
    concurrencies: list[int]


TARGETS = {
    "orpheus": Target(
        {"colocated": "orpheus_colocated"},
        # 118 frames of 7 tokens and 2,048 samples make 10.07 s.
        Speech(output_tokens=826, rounds=2, runs=3),
        [1, 16],
    ),
    "kokoro": Target({"colocated": "kokoro"}, Speech(rounds=10, runs=3), [32]),
    "qwen3-tts": Target(
        {"colocated": "qwen3_tts", "split": "qwen3_tts_split"},
        # 10 s, at 12.5 frames a second.
        Speech(output_tokens=125, rounds=3, runs=3),
        [1, 32],
    ),
    "whisper-turbo": Target(
        {"colocated": "whisper_large_v3_turbo", "split": "whisper_large_v3_turbo_split"},
        Transcription(clip_seconds=30, output_tokens=100, rounds=5, runs=3),
        [64],
    ),
    "qwen3-asr": Target(
        {"colocated": "qwen3_asr", "split": "qwen3_asr_split"},
        Transcription(clip_seconds=8, output_tokens=28, rounds=10, runs=3),
        [64],
    ),
}


def shortened(target: Target) -> Target:
    work = dataclasses.replace(target.work, rounds=1, runs=1)
    if isinstance(work, Speech):
        work = dataclasses.replace(work, words=3, output_tokens=work.output_tokens and 28)
    return Target(target.layouts, work, sorted({min(size, 2) for size in target.concurrencies}))


def run_baseline(arguments: argparse.Namespace, target: Target, weights: str) -> dict[str, Any]:
    """In a process of its own, which frees the GPU and may have other versions of packages."""
    job = dataclasses.asdict(target.work) | {"concurrencies": target.concurrencies}
    if isinstance(target.work, Speech):
        # The tokenizers that go with random weights have a token for each character.
        job["prompt_tokens"] = round(statistics.mean(map(len, target.work.texts(32, 0))))
    config = load_config(ROOT / "configs" / f"{target.layouts['colocated']}.yaml")
    paths = [arguments.packages and arguments.packages.resolve(), os.environ.get("PYTHONPATH")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, filter(None, paths)))}
    with tempfile.TemporaryDirectory() as scratch:
        configs = resolve_weights(find_family(config.model), weights, Path(scratch, "model"), None)
        output = Path(scratch, "baseline.json")
        command = [sys.executable, "-m", "benchmarks.baselines", arguments.target]
        command += [str(configs.folder), json.dumps(job), str(output)]
        if subprocess.run(command, cwd=ROOT, env=environment, check=False).returncode:
            raise StartupError("the baseline failed; docs/performance.md says what each one needs")
        return json.loads(output.read_text())


async def main() -> int:
    parser = parser_for(__doc__)
    flag = parser.add_argument
    flag("target", choices=TARGETS)
    flag("--packages", type=Path, help="a folder of further Python packages for the baseline")
    flag("--layout", choices=("colocated", "split"), help="only this one")
    flag("--no-baseline", action="store_true")
    flag("--brief", action="store_true", help="a few short requests, to try the script out")
    arguments = parser.parse_args()
    if arguments.brief and not arguments.output:
        raise StartupError("--brief needs --output")
    target, weights = TARGETS[arguments.target], arguments.weights or "random"
    target = shortened(target) if arguments.brief else target
    layouts = {name: c for name, c in target.layouts.items() if arguments.layout in (None, name)}
    if not layouts:
        raise StartupError(f"{arguments.target} has no {arguments.layout} layout")
    result = Result(
        arguments.target,
        arguments,
        model=arguments.target,
        weights=weights,
        workload=describe(target.work),
    )
    for layout, config in layouts.items():
        with serving(f"configs/{config}.yaml", weights) as url:
            rows = (await measure(url, target.work, target.concurrencies))["rows"]
        result.add(*({"layout": layout} | row for row in rows))
    if not arguments.no_baseline:
        baseline = run_baseline(arguments, target, weights)
        result.content["baseline_versions"] = baseline["versions"]
        by_concurrency = {row.pop("concurrency"): row for row in baseline["rows"]}
        for row in result.rows:
            row["baseline"] = by_concurrency[row["concurrency"]]
        result.save()
    return 0


if __name__ == "__main__":
    raise SystemExit(run_main(main))
