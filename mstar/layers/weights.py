"""Fills a module from a safetensors checkpoint, or with random values."""

import contextlib
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TypeVar

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from mstar.errors import StartupError
from mstar.graph.checkpoint import Checkpoint
from mstar.layers.linear import FusedLinear

M = TypeVar("M", bound=nn.Module)
_INDEX = "model.safetensors.index.json"


class Weights:
    """Handed to `Node.build`, during which new tensors default to `device` and `dtype`."""

    def __init__(self, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype) -> None:
        self._checkpoint = checkpoint
        self.device = device
        self.dtype = dtype

    @contextlib.contextmanager
    def as_default(self) -> Iterator[None]:
        before = torch.get_default_dtype()
        torch.set_default_dtype(self.dtype)
        try:
            with self.device:
                yield
        finally:
            torch.set_default_dtype(before)

    @torch.no_grad()
    def load(
        self, module: M, rename: Mapping[str, str] | None = None, ignore: tuple[str, ...] = ()
    ) -> M:
        """Fill every parameter, and refuse a checkpoint with weights missing or left over.

        `rename` replaces, in order, parts of the module's names to give the checkpoint's; a part
        that starts with "^" matches only at the start. Keys that start with one of `ignore` belong
        to other nodes.
        """
        targets = {_renamed(name, rename or {}): tensor for name, tensor in _targets(module)}
        if self._checkpoint.random:
            for name, target in targets.items():
                _randomise(name, target)
        else:
            self._read(targets, ignore)
        for part in module.modules():
            if after_load := getattr(part, "after_load", None):
                after_load()
        return module.eval()

    def _read(self, targets: dict[str, Tensor], ignore: tuple[str, ...]) -> None:
        missing, unexpected = set(targets), []
        for path in self._files():
            try:
                with safe_open(path, "pt") as file:
                    for name in file.keys():  # noqa: SIM118
                        if name in targets:
                            _copy(name, file.get_tensor(name), targets[name])
                            missing.discard(name)
                        elif not name.startswith(ignore) and not name.endswith(".inv_freq"):
                            unexpected.append(name)
            except (OSError, SafetensorError) as error:
                raise StartupError(f"cannot read {path}: {error}") from None
        for kind, names in (("lacks", sorted(missing)), ("has unexpected", unexpected)):
            if names:
                listed = ", ".join(names[:4]) + (f" and {len(names) - 4} more" if names[4:] else "")
                raise StartupError(f"{self._checkpoint.folder} {kind} weights: {listed}")

    def _files(self) -> list[Path]:
        folder = self._checkpoint.folder
        if self._checkpoint.has(_INDEX):
            shards = self._checkpoint.read(_INDEX, dict)["weight_map"].values()
            return [folder / name for name in sorted(set(shards))]
        if files := sorted(folder.glob("*.safetensors")):
            return files
        raise StartupError(f"{folder} has no .safetensors file; --weights random needs none")


def _targets(root: nn.Module) -> Iterator[tuple[str, Tensor]]:
    for path, module in root.named_modules():
        if not isinstance(module, FusedLinear):
            yield from module.named_parameters(path, recurse=False)
            continue
        parent, start = path[: path.rfind(".") + 1], 0
        for part, width in module.parts.items():
            yield f"{parent}{part}.weight", module.weight[start : start + width]
            if module.bias is not None and part in module.biased_parts:
                yield f"{parent}{part}.bias", module.bias[start : start + width]
            start += width


def _renamed(name: str, rename: Mapping[str, str]) -> str:
    for old, new in rename.items():
        name = f"^{name}".replace(old, new).removeprefix("^")
    return name


def _copy(name: str, source: Tensor, target: Tensor) -> None:
    if source.shape != target.shape:
        raise StartupError(
            f"{name} has shape {list(source.shape)}, but the config implies {list(target.shape)}"
        )
    target.copy_(source)


def _randomise(name: str, target: Tensor) -> None:
    """Seeded by name, so that every worker that hosts a node makes the same weights."""
    generator = torch.Generator(target.device).manual_seed(zlib.crc32(name.encode()))
    if target.ndim > 1:
        target.normal_(0, target[0].numel() ** -0.5, generator=generator)
    else:
        target.normal_(1.0 if name.endswith("weight") else 0.0, 0.1, generator=generator)
