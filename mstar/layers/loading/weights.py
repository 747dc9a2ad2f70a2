"""Fills a module from a checkpoint, or with random values."""

import contextlib
import functools
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from mstar.config.quantization import Format, Scheme
from mstar.distributed.parallel import current_parallel
from mstar.errors import StartupError
from mstar.layers.loading.files import (
    find_weight_files,
    fold_weight_norm,
    open_all,
    read_pickled,
    shape_of,
)
from mstar.layers.loading.quantized import UNUSED_ENDINGS, StoredMatrix, keys_of, random_codes
from mstar.layers.loading.shard import HasAfterLoad, HasShards, MatrixShard, Shard, Shards, Target
from mstar.layers.loading.stacked import unstack_experts
from mstar.layers.quantization.base import LinearBase, MethodFactory, current_method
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

    @functools.cached_property
    def scheme(self) -> Scheme | None:
        return self._checkpoint.quantization()

    def has(self, key: str) -> bool:
        """Whether the checkpoint stores this tensor. Never, where no weights are read."""
        with self._open() as stored:
            return key in stored

    def tie(self, embedding: str, head: str) -> bool:
        """For a config that ties these two keys: False if both are stored and they differ.

        transformers then keeps the stored head too. After True, `load` fills the embedding from
        whichever of the two is stored.
        """
        with self._open() as stored:
            if keys_of(head, stored) or (not stored and self._format_of(head, in_decoder=True)):
                return False
            if {embedding, head} <= stored.keys() and _differ(stored[embedding], stored[head]):
                return False
            self._tied[head] = "" if embedding in stored else embedding
        return True

    def _open(self) -> contextlib.AbstractContextManager[dict[str, Any]]:
        reads = self.device.type != "meta" and not self._checkpoint.random
        return open_all(find_weight_files(self._checkpoint) if reads else [])

    def _format_of(self, key: str, in_decoder: bool) -> Format | None:
        """By the config alone."""
        if not self.scheme or (self.scheme.only_decoder and not in_decoder):
            return None
        return self.scheme.format_of(key.removesuffix(".weight"))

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
        plain one. `convert` turns the stored tensors into those that the module has names for.
        """
        vars(module)["checkpoint_names"] = rename or {}
        is_meta = self.device.type == "meta"
        targets = [
            (_renamed(name, rename or {}), shard) for name, shard in _shards(module, is_meta)
        ]
        if is_meta or self._checkpoint.random:
            for name, shard in targets:
                self._make_up(name, shard)
        else:
            paths = find_weight_files(self._checkpoint, file)
            with open_all(paths, section, wanted := dict(targets)) as stored:
                self._read(targets, unstack_experts(convert(stored), wanted), ignore)
        if is_meta:
            # Only the shapes are wanted.
            return module.eval()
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

    def _make_up(self, name: str, shard: Target) -> None:
        if isinstance(shard, MatrixShard) and (form := self._format_of(name, shard.in_decoder)):
            shard.take(random_codes(name, shard.shape, shard.index, form, self.device))
        elif shard:
            self._fill(shard, functools.partial(_randomise, name))

    def _fill(self, shard: Shard | MatrixShard, write: Callable[[Shard], None]) -> None:
        plain = shard.plain(self.device) if isinstance(shard, MatrixShard) else shard
        if not plain.target.is_meta:
            write(plain)
        if isinstance(shard, MatrixShard):
            shard.take(plain.target)

    def _read(
        self, targets: list[tuple[str, Target]], tensors: dict[str, Any], ignore: tuple[str, ...]
    ) -> None:
        wanted = dict(targets)
        for head, embedding in self._tied.items():
            if (
                head not in wanted
                and (stored := tensors.pop(head, None)) is not None
                and embedding in wanted
            ):
                tensors[embedding] = stored
        missing, unexpected = set(), set(tensors)
        for name, shard in targets:
            if self.scheme and (keys := keys_of(name, tensors)):
                self._read_quantized(name, shard, tensors, self.scheme)
                unexpected -= {*keys, *_empty_bias(name, tensors)}
                continue
            if name not in tensors:
                unexpected -= fold_weight_norm(tensors, name)
            if name not in tensors:
                missing.add(name)
            elif shard:
                self._fill(
                    shard, functools.partial(_copy, name, tensors[name], scaled=bool(self.scheme))
                )
            unexpected.discard(name)
        unused = (".inv_freq", *(UNUSED_ENDINGS if self.scheme else ()))
        unexpected = {
            key for key in unexpected if not (key.startswith(ignore) or key.endswith(unused))
        }
        for kind, names in (("lacks", sorted(missing)), ("has unexpected", sorted(unexpected))):
            if names:
                listed = ", ".join(names[:4]) + (f" and {len(names) - 4} more" if names[4:] else "")
                raise StartupError(f"{self._checkpoint.folder} {kind} weights: {listed}")

    def _read_quantized(
        self, name: str, shard: Target, tensors: dict[str, Any], scheme: Scheme
    ) -> None:
        if shard is None:
            return
        matrix = StoredMatrix(name, shard.shape, tensors, scheme)
        if isinstance(shard, MatrixShard):
            shard.take(matrix.read(shard.index, self.device))
        else:
            # It is not a matrix that our kernels multiply by: a router's, say, or an embedding.
            _copy(name, matrix.read((slice(None), slice(None)), self.device).dequantize(), shard)


def _empty_bias(name: str, tensors: dict[str, Any]) -> list[str]:
    """AutoGPTQ saved a bias of zeros for a layer that has none."""
    key = f"{name.removesuffix('weight')}bias"
    return [key] if key in tensors and not tensors[key][...].any() else []


def checkpoint_keys(module: nn.Module) -> Callable[[str], str] | None:
    """If it was given to `Weights.load`: from its own names to the checkpoint's."""
    rename = vars(module).get("checkpoint_names")
    return None if rename is None else lambda name: _renamed(name, rename)


def _shards(root: nn.Module, only_unsized: bool = False) -> Shards:
    """With `only_unsized`, just those of layers that learn their size as they load."""
    for path, module in root.named_modules():
        if only_unsized and not (isinstance(module, LinearBase) and module.unpack):
            continue
        if isinstance(module, HasShards):
            yield from module.shards(path)
        else:
            for name, parameter in module.named_parameters(path, recurse=False):
                yield name, Shard(parameter, tuple(parameter.shape))


def _renamed(name: str, rename: Mapping[str, str]) -> str:
    for old, new in rename.items():
        name = f"^{name}".replace(old, new).removeprefix("^")
    return name


def _differ(first: Any, second: Any) -> bool:
    """Reads a block of rows at a time, and stops at the first that differs."""
    if (shape := shape_of(first)) != shape_of(second):
        return True
    blocks = (slice(row, min(row + 4096, shape[0])) for row in range(0, shape[0], 4096))
    return not all(torch.equal(first[rows], second[rows]) for rows in blocks)


def _copy(name: str, source: Any, shard: Shard, scaled: bool = False) -> None:
    """Reads only this rank's part. `scaled` says that the checkpoint's FP8 weights have scales."""
    if tuple(shape := shape_of(source)) != shard.shape:
        raise StartupError(f"{name} has shape {shape}, but the config implies {list(shard.shape)}")
    if shard.target.numel():
        shard.target.copy_(stored := source[shard.index or ...].reshape(shard.target.shape))
        if shard.target.is_floating_point():
            if stored.ndim > 1 and (
                not stored.is_floating_point() or (scaled and stored.itemsize == 1)
            ):
                raise StartupError(
                    f"{name} is quantized to {stored.dtype}, but has no scales that a "
                    "quantization_config describes"
                )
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
