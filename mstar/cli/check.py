"""`mstar check`: a model's faults, placement and memory, with no GPU and no weights."""

import argparse
import tempfile
from collections import defaultdict
from pathlib import Path

from mstar.config.placement import Instance
from mstar.config.schema import EngineConfig, locating_faults
from mstar.config.tuning import describe_inert
from mstar.deployment import Deployment
from mstar.engine.adapter_base import with_adapters_tokenizer, with_base
from mstar.engine.adapters import resolve_adapters
from mstar.engine.download import resolve_weights
from mstar.engine.preflight import deploy_without_weights
from mstar.errors import ConfigError, StartupError
from mstar.graph import Checkpoint
from mstar.launch import add_model_flags, resolve_config
from mstar.registry import find_family
from mstar.telemetry.profile import describe_bytes


def add_flags(parser: argparse.ArgumentParser) -> None:
    named = "a YAML file, a family, a shipped config, a Hugging Face id or a folder"
    parser.add_argument("model", nargs="?", help=named)
    add_model_flags(parser)
    parser.set_defaults(run=run, log_level="WARNING")


async def run(arguments: argparse.Namespace) -> int:
    subject = vars(arguments).get("model_flag") or arguments.model or arguments.config
    if arguments.model and _is_config_file(path := Path(arguments.model)):
        if arguments.config:
            raise ConfigError(f"{path} is a config already; remove --config")
        arguments.model, arguments.config = None, path
    config, _ = resolve_config(arguments)
    with tempfile.TemporaryDirectory(prefix="mstar-") as scratch:
        config, checkpoint = _small_files(config, Path(scratch), arguments.cache_dir)
        config = resolve_adapters(config, arguments.cache_dir)
        checkpoint = with_adapters_tokenizer(checkpoint, config, Path(scratch, "adapted"))
        deployment = deploy_without_weights(config, checkpoint)
        memory, scheme = _memory(deployment), checkpoint.quantization()
    notes = describe_inert(deployment.config, on_gpu=config.device != "cpu")
    print(f"Family: {config.model}")
    if scheme:
        print("Stored as:", ", ".join(map(str, scheme.formats)) or "plain weights")
        notes += scheme.notes
    print()
    print(*_placement(deployment), "", *memory, "", *(f"Note: {n}." for n in notes), sep="\n")
    print(f"{subject} is valid.")
    return 0


def _is_config_file(path: Path) -> bool:
    return not path.is_dir() and (path.exists() or path.suffix in (".yaml", ".yml"))


def _small_files(
    config: EngineConfig, scratch: Path, cache_dir: Path | None
) -> tuple[EngineConfig, Checkpoint]:
    """A checkpoint's configs and tokenizer, or the family's own where those are out of reach.

    The config comes back with the base in place of weights that are an adapter.
    """
    from huggingface_hub.errors import RepositoryNotFoundError

    with locating_faults(config):
        family = find_family(config.model)
    try:
        config = with_base(config, cache_dir)
        return config, resolve_weights(
            family, config.weights, scratch / "model", cache_dir, False, config.revision
        )
    except StartupError as error:
        # The hub's own refusal would stop the server too.
        if error.__cause__ is None or isinstance(error.__cause__, RepositoryNotFoundError):
            raise
        sizes = family.default_weights or family.__name__
        print(f"Checking against the built-in sizes of {sizes}, as {error}\n", flush=True)
    return config, resolve_weights(family, "random", scratch / "built-in", cache_dir, False)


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

    from mstar.worker.estimate import estimate_ranks

    config, lines = deployment.config, []
    on_gpu = config.device != "cpu"
    dtype = config.dtype if config.dtype != "auto" else "bfloat16" if on_gpu else "float32"
    for rank, estimate in estimate_ranks(deployment, on_gpu, getattr(torch, dtype)).items():
        rows = [(f"{name} weights", describe_bytes(n)) for name, n in estimate.weights.items()]
        rows += [(f"{name} LoRA slots", describe_bytes(n)) for name, n in estimate.adapters.items()]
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
