"""`mstar check`: a config's faults, placement and memory, with no GPU and no weights."""

import argparse
import tempfile
from collections import defaultdict
from pathlib import Path

from mstar.config.placement import Instance
from mstar.config.schema import RANDOM_PREFIX, EngineConfig, load_config, locating_faults
from mstar.config.strict import describe_unknown
from mstar.config.tuning import describe_inert
from mstar.deployment import Deployment
from mstar.engine.download import resolve_weights
from mstar.errors import ConfigError, StartupError
from mstar.graph import Checkpoint
from mstar.launch import shipped_configs
from mstar.registry import find_family
from mstar.telemetry.profile import describe_bytes


def add_flags(parser: argparse.ArgumentParser) -> None:
    flag = parser.add_argument
    flag("config", help="a YAML file, or the name of a shipped config")
    flag("--weights", help="a Hugging Face id, a folder, 'random' (published sizes) or 'tiny'")
    flag("--cache-dir", type=Path, help="where Hugging Face downloads are kept")
    parser.set_defaults(run=run, log_level="WARNING")


async def run(arguments: argparse.Namespace) -> int:
    config = load_config(_find(arguments.config))
    config.weights = arguments.weights or config.weights
    with tempfile.TemporaryDirectory(prefix="mstar-") as scratch:
        deployment = Deployment(config, _sizes(config, Path(scratch), arguments.cache_dir))
        memory = _memory(deployment)
    notes = describe_inert(deployment.config, on_gpu=config.device != "cpu")
    print(*_placement(deployment), "", *memory, "", *(f"Note: {n}." for n in notes), sep="\n")
    print(f"{arguments.config} is valid.")
    return 0


def _find(name: str) -> Path:
    shipped = shipped_configs()
    if Path(name).is_file() or "/" in name or Path(name).suffix:
        return Path(name)
    if name not in shipped:
        raise ConfigError(describe_unknown("config", name, shipped))
    return shipped[name]


def _sizes(config: EngineConfig, scratch: Path, cache_dir: Path | None) -> Checkpoint:
    """A checkpoint's JSON files, or the family's own where those are out of reach."""
    from huggingface_hub.errors import RepositoryNotFoundError

    with locating_faults(config):
        family = find_family(config.model)
    weights = config.weights or family.default_weights
    if weights is None:
        raise ConfigError(f"{family.__name__} has no default weights; set 'weights'")
    if weights not in ("random", "tiny"):
        try:
            source = weights.removeprefix(RANDOM_PREFIX)
            return resolve_weights(family, source, scratch / "joined", cache_dir, False)
        except StartupError as error:
            # The hub's own refusal would stop the server too.
            if error.__cause__ is None or isinstance(error.__cause__, RepositoryNotFoundError):
                raise
            sizes = family.default_weights or family.__name__
            print(f"Checking against the built-in sizes of {sizes}, as {error}\n", flush=True)
    checkpoint = Checkpoint(scratch, random=True)
    family.write_configs(checkpoint, tiny=weights == "tiny")
    return checkpoint


def _placement(deployment: Deployment) -> list[str]:
    walks: defaultdict[tuple[str, tuple[Instance, ...]], list[str]] = defaultdict(list)
    for (node, walk), instances in deployment.placement.replicas.items():
        walks[node, instances].append(walk)
    lines = ["Placement"]
    for (node, instances), names in walks.items():
        first = instances[0]
        parts = [f"ranks {' and '.join(str(list(instance.ranks)) for instance in instances)}"]
        counts = {"replicas": len(instances), "tp_size": first.tp_size, "sp_size": first.sp_size}
        parts += [f"{key} {count}" for key, count in counts.items() if count > 1]
        if deployment.placement.experts[node].parallel == "ep":
            parts.append("whole experts per rank")
        if quantization := deployment.placement.quantization[node]:
            parts.append(f"{quantization} weights")
        lines.append(f"  {node} ({', '.join(names)}): {', '.join(parts)}")
    return lines


def _memory(deployment: Deployment) -> list[str]:
    # Imported only now: torch takes seconds to load, and most faults show without it.
    import torch

    from mstar.worker.estimate import estimate_rank

    config, lines = deployment.config, []
    on_gpu = config.device != "cpu"
    dtype = config.dtype if config.dtype != "auto" else "bfloat16" if on_gpu else "float32"
    for rank in deployment.placement.ranks:
        estimate = estimate_rank(deployment, rank, on_gpu, getattr(torch, dtype))
        rows = [(f"{name} weights", describe_bytes(n)) for name, n in estimate.weights.items()]
        rows += [(f"{name} sampler", describe_bytes(n)) for name, n in estimate.samplers.items()]
        rows += [(name, describe_bytes(n)) for name, n in estimate.states.items()]
        rows.append(("total", describe_bytes(estimate.device_bytes)))
        for name, per_token in estimate.unsized.items():
            rows.append((name, f"from what is left, at {describe_bytes(per_token)} per token"))
        rows += [
            (f"{name} host pool", f"{describe_bytes(n)} of RAM")
            for name, n in estimate.host.items()
        ]
        device = f"GPU {config.device_of(rank)}" if on_gpu else "the CPU"
        lines.append(f"Rank {rank} on {device}, {dtype}")
        lines += [f"  {label:<26} {amount}" for label, amount in rows]
    return [*lines, "Activations, CUDA graphs and attention scratch come on top."]
