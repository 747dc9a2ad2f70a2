"""Turns a `weights` setting into a folder on this machine."""

import logging
import shutil
from pathlib import Path

from mstar.errors import ConfigError, StartupError
from mstar.graph import Checkpoint, Model, write_toy_tokenizer

log = logging.getLogger(__name__)

RANDOM_PREFIX = "random:"
_SMALL_FILES = ["*.json", "*.jinja"]
_INDEX = "model.safetensors.index.json"


def resolve_weights(
    family: type[Model], weights: str | None, scratch: Path, cache_dir: Path | None
) -> Checkpoint:
    """Made-up files go into the new folder `scratch`."""
    weights = weights or family.default_weights
    if weights is None:
        raise ConfigError(f"{family.__name__} has no default weights; set 'weights'")
    if weights not in ("random", "tiny") and not weights.startswith(RANDOM_PREFIX):
        return fetch(weights, cache_dir)
    log.warning("The weights are random, so the output is noise.")
    scratch.mkdir()
    checkpoint = Checkpoint(scratch, random=True)
    if weights.startswith(RANDOM_PREFIX):
        _borrow_configs(fetch(weights.removeprefix(RANDOM_PREFIX), cache_dir, False), checkpoint)
    else:
        family.write_configs(checkpoint, tiny=weights == "tiny")
    return checkpoint


def fetch(source: str, cache_dir: Path | None, with_weights: bool = True) -> Checkpoint:
    """`source` is a folder or a Hugging Face id."""
    if (folder := Path(source).expanduser()).is_dir():
        return Checkpoint(folder.resolve())
    if source.startswith((".", "/", "~")) or source.count("/") != 1:
        raise ConfigError(f"{source!r} is neither a folder nor a Hugging Face id (owner/name)")
    checkpoint = _download(source, _SMALL_FILES, cache_dir)
    if with_weights:
        log.info("Fetching the weights of %s", source)
        shards = ["model.safetensors"]
        if checkpoint.has(_INDEX):
            shards = sorted(set(checkpoint.read(_INDEX, dict)["weight_map"].values()))
        checkpoint = _download(source, _SMALL_FILES + shards, cache_dir)
    return checkpoint


def _download(repository: str, patterns: list[str], cache_dir: Path | None) -> Checkpoint:
    from huggingface_hub import snapshot_download

    try:
        folder = snapshot_download(repository, allow_patterns=patterns, cache_dir=cache_dir)
    except Exception as error:
        cause = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise StartupError(
            f"{repository!r} is not a folder, and cannot be fetched from Hugging Face: {cause}"
        ) from error
    return Checkpoint(Path(folder))


def _borrow_configs(source: Checkpoint, target: Checkpoint) -> None:
    for pattern in _SMALL_FILES:
        for path in source.folder.glob(pattern):
            shutil.copyfile(path, target.folder / path.name)
    vocab_size = source.read("config.json", dict).get("vocab_size")
    if vocab_size and not target.has("tokenizer.json"):
        write_toy_tokenizer(target, vocab_size, ["<|end|>"])
