"""Fills a module from a checkpoint, or with random values."""

import contextlib
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from mstar.distributed.parallel import current_parallel
from mstar.errors import StartupError
from mstar.layers.loading.files import (
    find_weight_files,
    fold_weight_norm,
    open_tensors,
    read_pickled,
)
from mstar.layers.loading.shard import HasAfterLoad, HasShards, Shard
from mstar.layers.quantization.base import MethodFactory, current_method
from mstar.processing.checkpoint import Checkpoint

M = TypeVar("M", bound=nn.Module)
Converter = Callable[[dict[str, Any]], dict[str, Any]]


class Weights:
    """Handed to `Node.build`, during which new tensors default to `device` and `dtype`."""

    def __init__(self, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype) -> None:
        self._checkpoint = checkpoint
        self.device = device
        self.dtype = dtype
        self._shared: dict[tuple[str, int, MethodFactory], Any] = {}
        # Per tied head's key, the embedding that it must fill, or "" if that is stored too.
        self._tied: dict[str, str] = {}

    def part(self, name: str) -> "Weights":
        """The weights in a subfolder of the checkpoint, or in one of the model's `companions`."""
        return Weights(self._checkpoint.part(name), self.device, self.dtype)

    def shared(self, name: str, build: Callable[[], M]) -> M:
        """What `build` returns, made once for all of a rank's nodes that ask under this name."""
        key = name, current_parallel().whole.size, current_method()
        if key not in self._shared:
            self._shared[key] = build()
        return self._shared[key]

    def tie(self, embedding: str, head: str) -> bool:
        """For a config that ties these two keys: False if both are stored and they differ.

        transformers then keeps the stored head too. After True, `load` fills the embedding from
        whichever of the two is stored.
        """
        if self.device.type != "meta" and not self._checkpoint.random:
            with contextlib.ExitStack() as files:
                stored: dict[str, Any] = {}
                for path in find_weight_files(self._checkpoint):
                    stored |= files.enter_context(open_tensors(path))
                if {embedding, head} <= stored.keys() and _differ(stored[embedding], stored[head]):
                    return False
                self._tied[head] = "" if embedding in stored else embedding
        return True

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
        self,
        module: M,
        rename: Mapping[str, str] | None = None,
        ignore: tuple[str, ...] = (),
        file: str | None = None,
        section: str | None = None,
        convert: Converter = dict,
    ) -> M:
        """Fill every parameter, and refuse a checkpoint with weights missing or left over.

        `rename` replaces, in order, parts of the module's names to give the checkpoint's; a part
        that starts with "^" matches only at the start. Keys that start with one of `ignore` belong
        to other nodes. `file` is the weights' name or a pattern for it, if they are not where
        transformers looks for them. In a training run's pickle, `section` is the key
        of the module's own dictionary. A weight that was saved with weight norm is folded into a
        plain one. `convert` turns each file's tensors into those that the module has names for.
        """
        vars(module)["checkpoint_names"] = rename or {}
        if self.device.type == "meta":
            # Only the shapes are wanted.
            return module.eval()
        targets = {_renamed(name, rename or {}): shard for name, shard in _shards(module)}
        if self._checkpoint.random:
            for name, shard in targets.items():
                if shard:
                    _randomise(name, shard)
        else:
            self._read(targets, ignore, find_weight_files(self._checkpoint, file), section, convert)
        for part in module.modules():
            if isinstance(part, HasAfterLoad):
                part.after_load()
        return module.eval()

    def tensor(self, file: str, shape: tuple[int, ...]) -> Tensor:
        """The one tensor that `torch.save` wrote to `file`, in float32."""
        shard = Shard(torch.empty(shape, dtype=torch.float32, device=self.device), shape)
        if self.device.type == "meta":
            return shard.target
        if self._checkpoint.random:
            _randomise(file, shard)
        elif isinstance(saved := read_pickled(self._checkpoint.folder / file), Tensor):
            _copy(file, saved, shard)
        else:
            raise StartupError(f"{self._checkpoint.folder / file} is not a single tensor")
        return shard.target

    def _read(
        self,
        targets: dict[str, Shard | None],
        ignore: tuple[str, ...],
        paths: list[Path],
        section: str | None,
        convert: Converter,
    ) -> None:
        missing, unexpected = set(targets), []
        sources: dict[str, Path] = {}
        for path in paths:
            with open_tensors(path, section) as stored:
                tensors = convert(stored)
                for name in missing - tensors.keys():
                    fold_weight_norm(tensors, name)
                for key, tensor in tensors.items():
                    if (name := key if key in targets else self._tied.get(key, key)) in targets:
                        if (earlier := sources.setdefault(name, path)) != path:
                            raise StartupError(
                                f"both {earlier} and {path} hold {name}; remove the stray file"
                            )
                        if shard := targets[name]:
                            _copy(key, tensor, shard)
                        missing.discard(name)
                    elif not (
                        key in self._tied or key.startswith(ignore) or key.endswith(".inv_freq")
                    ):
                        unexpected.append(key)
        for kind, names in (("lacks", sorted(missing)), ("has unexpected", unexpected)):
            if names:
                listed = ", ".join(names[:4]) + (f" and {len(names) - 4} more" if names[4:] else "")
                raise StartupError(f"{self._checkpoint.folder} {kind} weights: {listed}")


def checkpoint_keys(module: nn.Module) -> Callable[[str], str] | None:
    """If it was given to `Weights.load`: from its own names to the checkpoint's."""
    rename = vars(module).get("checkpoint_names")
    return None if rename is None else lambda name: _renamed(name, rename)


def _shards(root: nn.Module) -> Iterator[tuple[str, Shard | None]]:
    for path, module in root.named_modules():
        if isinstance(module, HasShards):
            yield from module.shards(path)
        else:
            for name, parameter in module.named_parameters(path, recurse=False):
                yield name, Shard(parameter, tuple(parameter.shape))


def _renamed(name: str, rename: Mapping[str, str]) -> str:
    for old, new in rename.items():
        name = f"^{name}".replace(old, new).removeprefix("^")
    return name


def _shape(source: Any) -> list[int]:
    return list(source.shape) if isinstance(source, Tensor) else source.get_shape()


def _differ(first: Any, second: Any) -> bool:
    """Reads a block of rows at a time, and stops at the first that differs."""
    if (shape := _shape(first)) != _shape(second):
        return True
    blocks = (slice(row, min(row + 4096, shape[0])) for row in range(0, shape[0], 4096))
    return not all(torch.equal(first[rows], second[rows]) for rows in blocks)


def _copy(name: str, source: Any, shard: Shard) -> None:
    """Reads only this rank's part."""
    if tuple(shape := _shape(source)) != shard.shape:
        raise StartupError(f"{name} has shape {shape}, but the config implies {list(shard.shape)}")
    if shard.target.numel():
        shard.target.copy_(stored := source[shard.index or ...].reshape(shard.target.shape))
        if shard.target.is_floating_point():
            if not stored.is_floating_point() and stored.ndim > 1:
                raise StartupError(f"{name} is {stored.dtype}; quantized weights are not supported")
            # One pass with no temporary. It follows the copy, to catch overflow in a narrower type.
            if not torch.stack(shard.target.aminmax()).isfinite().all():
                dtype = str(shard.target.dtype).removeprefix("torch.")
                raise StartupError(f"the weight {name} holds NaN or infinity in {dtype}")


def _randomise(name: str, shard: Shard) -> None:
    """Seeded by name, so that every layout gets the same weights."""
    whole = shard.target.new_empty(shard.shape)
    generator = torch.Generator(whole.device).manual_seed(zlib.crc32(name.encode()))
    if whole.ndim > 1:
        whole.normal_(0, whole[0].numel() ** -0.5, generator=generator)
    else:
        whole.normal_(1.0 if name.endswith("weight") else 0.0, 0.1, generator=generator)
    shard.target.copy_(whole[shard.index].reshape(shard.target.shape))
