"""Turns a `weights` setting into a folder on this machine."""

import hashlib
import logging
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from fnmatch import fnmatch
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from mstar.config.schema import RANDOM_PREFIX
from mstar.errors import ConfigError, StartupError, writing_to
from mstar.graph import Checkpoint, Model, write_toy_tokenizer

log = logging.getLogger(__name__)

# The Python files run only under `trust_remote_code`.
_SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model", "*.py"]
_URLS = ("https://", "http://")


def resolve_weights(
    family: type[Model],
    weights: str | None,
    scratch: Path,
    cache_dir: Path | None,
    with_weights: bool = True,
    revision: str | None = None,
) -> Checkpoint:
    """Made-up files, and links that join repositories, go into the new folder `scratch`."""
    if not (weights := weights or family.default_weights):
        raise ConfigError(f"{family.__name__} has no default weights; set 'weights'")
    check_revision(weights, revision)
    with writing_to(scratch.parent):
        return _resolve(family, weights, scratch, cache_dir, with_weights, revision)


def is_hub_id(weights: str | None) -> bool:
    if not weights or weights.startswith((".", "/", "~", RANDOM_PREFIX)):
        return False
    return weights.count("/") == 1 and not Path(weights).exists()


def check_revision(weights: str, revision: str | None) -> None:
    if revision and not is_hub_id(weights.removeprefix(RANDOM_PREFIX)):
        raise ConfigError(
            f"only a Hugging Face id has revisions, and {weights} is not one", "revision"
        )


def _resolve(
    family: type[Model],
    weights: str,
    scratch: Path,
    cache_dir: Path | None,
    with_weights: bool,
    revision: str | None,
) -> Checkpoint:
    source = weights.removeprefix(RANDOM_PREFIX)
    if source.startswith(_URLS) or Path(source).expanduser().is_file():
        if source == weights:
            return _single_file(source, scratch, cache_dir, with_weights)
        # One file has no configs to borrow.
        weights = "random"
    if weights not in ("random", "tiny") and not weights.startswith(RANDOM_PREFIX):
        parts = _fetch_parts(family, weights, cache_dir, with_weights, revision)
        return parts[""] if len(parts) == 1 else _link(parts, scratch)
    if with_weights:
        log.warning("The weights are random, so the output is noise.")
    scratch.mkdir()
    checkpoint = Checkpoint(scratch, random=True)
    if weights.startswith(RANDOM_PREFIX):
        parts = _fetch_parts(family, source, cache_dir, False, revision)
        _borrow_configs(parts, checkpoint)
    else:
        family.write_configs(checkpoint, tiny=weights == "tiny")
    return checkpoint


def fetch(
    source: str,
    cache_dir: Path | None,
    with_weights: bool = True,
    extra: Sequence[str] = (),
    revision: str | None = None,
) -> Checkpoint:
    """`source` is a folder or a Hugging Face id. `extra` has patterns of further weight files."""
    check_revision(source, revision)
    if (folder := Path(source).expanduser()).is_dir():
        return Checkpoint(folder.resolve())
    if not is_hub_id(source):
        raise ConfigError(f"{source!r} is neither a folder nor a Hugging Face id (owner/name)")
    checkpoint = _download(source, _SMALL_FILES, cache_dir, revision)
    if with_weights:
        log.info("Fetching the weights of %s", source)
        # The indexes have come with the small files. Of the single files, each is tried in turn.
        for name in checkpoint.weight_choices():
            if checkpoint.has(name) or not name.endswith(".json"):
                wanted = [*_SMALL_FILES, *checkpoint.shards(name), *extra]
                if (checkpoint := _download(source, wanted, cache_dir, revision)).has(name):
                    break
    return checkpoint


def _fetch_parts(
    family: type[Model],
    source: str,
    cache_dir: Path | None,
    with_weights: bool,
    revision: str | None,
) -> dict[str, Checkpoint]:
    """By subfolder: the checkpoint itself under "", and the companions that it lacks."""
    extra = family.extra_files
    parts = {"": fetch(source, cache_dir, with_weights, extra, revision)}
    for name, repository in family.companions.items():
        # The companion named so lends only its tokenizer, to weights that have none.
        lends_tokenizer = name == "tokenizer"
        if lends_tokenizer and parts[""].has("tokenizer.json"):
            continue
        if not parts[""].part(name).folder.is_dir():
            own = [p.removeprefix(f"{name}/") for p in extra if p.startswith(f"{name}/")]
            try:
                parts[name] = fetch(
                    repository, cache_dir, with_weights and not lends_tokenizer, own
                )
            except StartupError as error:
                hint = f"a copy of it in the weights' subfolder {name!r} would do"
                raise StartupError(f"{error}; {hint}") from error.__cause__
    return parts


def _single_file(
    source: str, scratch: Path, cache_dir: Path | None, with_weights: bool
) -> Checkpoint:
    """A folder that holds a link to one file of weights, for a family that needs no more."""
    scratch.mkdir()
    if with_weights:
        is_url = source.startswith(_URLS)
        file = _download_url(source, cache_dir) if is_url else Path(source).expanduser()
        (scratch / file.name).symlink_to(file.absolute())
    return Checkpoint(scratch)


def _download_url(url: str, cache_dir: Path | None) -> Path:
    import httpx
    from huggingface_hub.constants import HF_ASSETS_CACHE, HF_HUB_OFFLINE

    folder = Path(cache_dir or HF_ASSETS_CACHE, "mstar", hashlib.sha256(url.encode()).hexdigest())
    try:
        target = folder / (Path(urlsplit(url).path).name or "weights")
        if target.is_file():
            return target
        if HF_HUB_OFFLINE:
            raise OSError("HF_HUB_OFFLINE is set")
        log.info("Fetching %s into %s", target.name, folder)
        folder.mkdir(parents=True, exist_ok=True)
        # It gets its name only once it is whole.
        with tempfile.TemporaryDirectory(dir=folder) as unfinished:
            part = Path(unfinished, target.name)
            with (
                httpx.stream("GET", url, follow_redirects=True, timeout=60) as response,
                part.open("wb") as file,
            ):
                file.writelines(response.raise_for_status().iter_bytes())
            return part.replace(target)
    except (httpx.HTTPError, httpx.InvalidURL, OSError, ValueError) as error:
        raise StartupError(
            f"cannot fetch {url}: {_first_line(error)}; --weights also takes a downloaded copy"
        ) from error


def _first_line(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]


def _link(parts: Mapping[str, Checkpoint], scratch: Path) -> Checkpoint:
    scratch.mkdir()
    targets = {path.name: path for path in parts[""].folder.iterdir()}
    for name, target in (targets | {n: part.folder for n, part in parts.items() if n}).items():
        (scratch / name).symlink_to(target.absolute())
    return Checkpoint(scratch)


def _download(
    repository: str, patterns: list[str], cache_dir: Path | None, revision: str | None
) -> Checkpoint:
    from huggingface_hub.errors import RevisionNotFoundError

    try:
        return Checkpoint(_snapshot(repository, patterns, cache_dir, revision))
    except RevisionNotFoundError:
        raise ConfigError(f"{repository} has no revision {revision or 'main'!r}") from None
    except Exception as error:
        cause = _first_line(error)
        raise StartupError(
            f"{repository!r} is not a folder, and cannot be fetched from Hugging Face: {cause}"
        ) from error


def _snapshot(
    repository: str, patterns: list[str], cache_dir: Path | None, revision: str | None
) -> Path:
    import huggingface_hub as hub
    from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

    where: dict[str, Any] = {"cache_dir": cache_dir, "revision": revision}
    try:
        return Path(hub.snapshot_download(repository, allow_patterns=patterns, **where))
    except LocalEntryNotFoundError as error:
        cause = error.__cause__
        if not (isinstance(cause, HfHubHTTPError) and cause.response.status_code == 404):
            raise
        # A mirror may name a latest commit that it does not hold, and still serve the branch.
        folders = {
            hub.hf_hub_download(repository, name, **where).removesuffix(name)
            for name in hub.list_repo_files(repository, revision=revision)
            if any(fnmatch(name, pattern) for pattern in patterns)
        }
        if len(folders) != 1:
            raise
        return Path(folders.pop())


def _borrow_configs(parts: Mapping[str, Checkpoint], target: Checkpoint) -> None:
    for name, source in parts.items():
        for pattern in (depth + files for files in _SMALL_FILES for depth in ("", "*/")):
            for path in source.folder.glob(pattern):
                copy = target.folder / name / path.relative_to(source.folder)
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, copy)
    vocab_size = parts[""].read("config.json", dict).get("vocab_size")
    if vocab_size and not (target.has("tokenizer.json") or target.has("vocab.json")):
        write_toy_tokenizer(target, vocab_size, ["<|end|>"])
