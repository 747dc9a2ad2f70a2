"""Reads the tensors of a checkpoint, whichever way they were saved."""

import contextlib
from collections.abc import Container, Iterator, Mapping
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from mstar.errors import StartupError
from mstar.processing.checkpoint import Checkpoint

# How PyTorch's two weight norms name a weight's length and its direction.
_WEIGHT_NORMS = (
    ("weight_g", "weight_v"),
    ("parametrizations.weight.original0", "parametrizations.weight.original1"),
)


def find_weight_files(checkpoint: Checkpoint, pattern: str | None = None) -> list[Path]:
    folder = checkpoint.folder
    if pattern:
        if len(files := list(folder.glob(pattern))) != 1:
            found = ", ".join(sorted(file.name for file in files)) or "none"
            raise StartupError(f"{folder} must have one file {pattern}, and has {found}")
        return files
    if not (files := checkpoint.weight_files()):
        wanted = ", ".join(checkpoint.weight_choices())
        raise StartupError(f"{folder} has no weights ({wanted}); --weights random needs none")
    return files


@contextlib.contextmanager
def open_tensors(path: Path, section: str | None = None) -> Iterator[dict[str, Any]]:
    """By name, tensors or safetensors slices. Both are read from disk only where indexed."""
    try:
        if path.suffix == ".safetensors":
            with safe_open(path, "pt") as file:
                yield {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
        elif section is None:
            yield dict(_flattened("", read_pickled(path), path))
        elif isinstance(saved := read_pickled(path), Mapping) and section in saved:
            # Trainers wrap a network, which then saves its keys with this prefix.
            tensors = _flattened("", saved[section], path)
            yield {name.removeprefix("backbone."): tensor for name, tensor in tensors}
        else:
            raise StartupError(f"{path} has no weights under the key {section!r}")
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error}") from None
    except SafetensorError as error:
        raise StartupError(f"cannot read {path}: it is cut short or corrupt ({error})") from None


@contextlib.contextmanager
def open_all(
    paths: list[Path], section: str | None = None, wanted: Container[str] = ()
) -> Iterator[dict[str, Any]]:
    """The tensors of all the files, since a matrix and its scales may lie in different ones."""
    tensors: dict[str, Any] = {}
    sources: dict[str, Path] = {}
    with contextlib.ExitStack() as files:
        for path in paths:
            tensors |= (own := files.enter_context(open_tensors(path, section)))
            for name in own:
                matrix = name.replace(".qweight", ".weight").removesuffix("_packed")
                if (earlier := sources.setdefault(name, path)) != path and matrix in wanted:
                    raise StartupError(
                        f"both {earlier} and {path} hold {name}; remove the stray file"
                    )
        yield tensors


def shape_of(source: Any) -> list[int]:
    """Of a tensor or a safetensors slice."""
    return list(source.shape) if isinstance(source, Tensor) else source.get_shape()


def read_pickled(path: Path) -> Any:
    """What `torch.save` wrote. A file that would run code is refused."""
    try:
        with path.open("rb") as file:
            # Files from before PyTorch 1.6 are not archives, and cannot be mapped.
            is_archive = file.read(2) == b"PK"
        return torch.load(path, map_location="cpu", weights_only=True, mmap=is_archive)
    except UnpicklingError:
        raise StartupError(f"cannot read {path}: it is not a file of plain tensors") from None
    # A corrupt pickle can raise anything.
    except Exception as error:
        raise StartupError(f"cannot read {path}: {str(error) or 'it is cut short'}") from None


def fold_weight_norm(tensors: dict[str, Any], name: str) -> set[str]:
    """If the weight `name` was saved as a length and a direction, adds it and gives their keys."""
    for endings in _WEIGHT_NORMS if name.endswith("weight") else ():
        parts = [name.removesuffix("weight") + ending for ending in endings]
        if all(part in tensors for part in parts):
            length, direction = (tensors[part][...].float() for part in parts)
            sizes = length.shape or (1,) * direction.ndim
            across = [axis for axis, size in enumerate(sizes) if size == 1]
            norm = torch.linalg.vector_norm(direction, dim=across, keepdim=True)
            tensors[name] = direction * (length / norm)
            return set(parts)
    return set()


def _flattened(prefix: str, saved: Any, path: Path) -> Iterator[tuple[str, Tensor]]:
    if isinstance(saved, Mapping):
        for key, value in saved.items():
            # A module trained under DataParallel saves its keys with this prefix.
            yield from _flattened(f"{prefix}{str(key).removeprefix('module.')}.", value, path)
    elif isinstance(saved, Tensor) and prefix:
        yield prefix.removesuffix("."), saved
    else:
        raise StartupError(f"cannot read {path}: it is not a dictionary of tensors")
