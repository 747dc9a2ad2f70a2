"""Refuses a checkpoint from its small files, before its weights are downloaded."""

import subprocess
from pathlib import Path

import msgspec

from mstar.config.schema import EngineConfig
from mstar.deployment import Deployment
from mstar.engine.adapter_base import with_adapters_tokenizer
from mstar.engine.download import is_hub_id, resolve_weights
from mstar.errors import StartupError
from mstar.graph import Checkpoint, Model, TextModel
from mstar.processes import python_command
from mstar.registry import find_family
from mstar.transport.settings import Role


def fetch_checked(
    config: EngineConfig, role: Role | None, folder: Path, cache_dir: Path | None
) -> Checkpoint:
    """The config's weights. What has to be made up or linked goes under `folder`."""
    family, weights, revision = find_family(config.model), config.weights, config.revision
    # A plug-in's `declare` may read its `extra_files`, which come only with the weights.
    can_check = family.__module__.startswith("mstar.") or not family.extra_files
    if can_check and is_hub_id(weights or family.default_weights):
        small = resolve_weights(family, weights, folder / "configs", cache_dir, False, revision)
        if not _has_weights(family, small):
            small = with_adapters_tokenizer(small, config, folder / "adapted-configs")
            deploy_without_weights(config, small, role)
            _build_nodes(config, small, role)
    whole = resolve_weights(family, weights, folder / "model", cache_dir, True, revision)
    return with_adapters_tokenizer(whole, config, folder / "adapted")


def deploy_without_weights(
    config: EngineConfig, checkpoint: Checkpoint, role: Role | None = None
) -> Deployment:
    """Raises what the conductor would for the configs, the tokenizer and the chat template."""
    deployment = Deployment(config, checkpoint, role)
    if isinstance(deployment.model, TextModel):
        deployment.model.warm_up()
    return deployment


def _has_weights(family: type[Model], checkpoint: Checkpoint) -> bool:
    extra = (path for pattern in family.extra_files for path in checkpoint.folder.glob(pattern))
    files = checkpoint.weight_files() or list(extra)
    return bool(files) and all(path.is_file() for path in files)


def _build_nodes(config: EngineConfig, checkpoint: Checkpoint, role: Role | None) -> None:
    """In a child process, since it takes torch. Any crash is left for the workers to report."""
    child = subprocess.run(
        python_command("-m", "mstar.worker.estimate"),
        input=msgspec.msgpack.encode([config, str(checkpoint.folder), role]),
        capture_output=True,
        check=False,
    )
    if child.returncode == 2:
        raise StartupError(child.stdout.decode().strip())
