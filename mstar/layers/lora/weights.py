"""Reads a PEFT adapter's tensors. Each of them is used or checked, or the adapter is refused."""

import contextlib
import hashlib
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mstar.errors import StartupError
from mstar.layers.loading.files import open_tensors
from mstar.lora.names import Layers, Shape, match_layers, short_name, without_wrappers
from mstar.lora.peft_config import PeftConfig, find_weight_file
from mstar.processing.checkpoint import Checkpoint

_FACTOR = re.compile(r"(.+)\.lora_(?:embedding_)?([AB])(?:\.default)?(?:\.weight)?")
# A trainer may have held the base in bfloat16 or float16.
_ROUNDING = {"rtol": 2**-7, "atol": 2**-23}
_ROWS_AT_ONCE = 4096


class Factors(NamedTuple):
    """A layer's weight gains `scale * b @ a`."""

    a: Tensor
    b: Tensor
    scale: float


def adapted_modules(folder: Path) -> dict[str, Shape]:
    with open_tensors(find_weight_file(folder)) as tensors:
        return _shapes_of(_sort_tensors(tensors)[0])


def read_adapter(
    folder: Path, layers: Layers, most_rank: int, base: Checkpoint | None
) -> dict[str, Factors]:
    """By its name in `layers`. With `base`, the copies of the base's weights are checked too."""
    config = PeftConfig.read(folder)
    with open_tensors(find_weight_file(folder)) as tensors:
        pairs, copies = _sort_tensors(tensors)
        adapter = {
            name: _read_factors(module, *pairs[module], config, most_rank)
            for module, name in match_layers(_shapes_of(pairs), layers).items()
        }
        if base and copies:
            _check_copies(copies, base)
    return adapter


def digest_of(adapter: Mapping[str, Factors]) -> str:
    digest = hashlib.sha256()
    for name, (a, b, scale) in sorted(adapter.items()):
        digest.update(f"{name} {scale} {len(a)} {a.dtype} {b.dtype}".encode())
        for factor in (a, b):
            digest.update(factor.flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _sort_tensors(tensors: Mapping[str, Any]) -> tuple[dict[str, tuple[Any, Any]], dict[str, Any]]:
    """A and B by module, and the whole matrices that PEFT saves beside them, also by module."""
    factors: defaultdict[str, dict[str, Any]] = defaultdict(dict)
    copies = {}
    for key, tensor in tensors.items():
        name, axes = without_wrappers(key), len(_shape(tensor))
        if (match := _FACTOR.fullmatch(name)) and axes >= 2 and match[2] not in factors[match[1]]:
            factors[match[1]][match[2]] = tensor
        elif name.endswith(".weight") and axes == 2 and not match:
            copies[name.removesuffix(".weight").removesuffix(".base_layer")] = tensor
        else:
            raise StartupError(f"its tensor {key:.200} is no part of a plain LoRA adapter")
    if halves := [module for module, pair in factors.items() if len(pair) < 2]:
        raise StartupError(f"it has only one of lora_A and lora_B for {halves[0]}")
    if not factors:
        raise StartupError("it has no lora_A and lora_B tensors")
    pairs = {module: (pair["A"], pair["B"]) for module, pair in factors.items()}
    # B starts at zero, and stays so in a part that never ran, such as a tower with no images.
    trained = {module: (a, b) for module, (a, b) in pairs.items() if b[...].float().any()}
    return trained or pairs, copies


def _shapes_of(pairs: Mapping[str, tuple[Any, Any]]) -> dict[str, Shape]:
    return {module: (_shape(b)[0], _shape(a)[1]) for module, (a, b) in pairs.items()}


def _read_factors(module: str, a: Any, b: Any, config: PeftConfig, most_rank: int) -> Factors:
    if not config.targets(module):
        raise StartupError(f"it has tensors for {module}, which its config does not target")
    rank, shapes = config.rank_of(module), (_shape(a), _shape(b))
    if (shapes[0][:-1], shapes[1][1:]) != ([rank], [rank]):
        raise StartupError(
            f"its config gives {module} the rank {rank}, but A and B have the shapes {shapes}"
        )
    if rank > most_rank:
        raise StartupError(f"its rank is {rank}, and max_lora_rank is {most_rank}")
    factors = Factors(a[...].detach(), b[...].detach(), config.scale_of(module))
    if not (factors.a.is_floating_point() and factors.b.is_floating_point()):
        raise StartupError(f"its tensors for {module} are not floating-point numbers")
    return factors


def _check_copies(copies: Mapping[str, Any], base: Checkpoint) -> None:
    """PEFT saves the embeddings whole if it adapts them, or if they were resized or trained."""
    with contextlib.ExitStack() as files:
        stored = {
            short_name(key.removesuffix(".weight")): tensor
            for path in base.weight_files()
            for key, tensor in files.enter_context(open_tensors(path)).items()
        }
        for module, copy in copies.items():
            # A tied matrix is stored under only one of its names.
            name = short_name(module)
            originals = [stored[name]] if name in stored else stored.values()
            if not any(_is_same(copy, original) for original in originals):
                raise StartupError(
                    f"it has a whole {module} that is not the base's, which is not supported; "
                    "merge it into the base"
                )


def _is_same(copy: Any, original: Any) -> bool:
    if (shape := _shape(copy)) != _shape(original):
        return False
    starts = range(0, shape[0], _ROWS_AT_ONCE)
    blocks = (slice(start, min(start + _ROWS_AT_ONCE, shape[0])) for start in starts)
    return all(copy[rows].float().allclose(original[rows].float(), **_ROUNDING) for rows in blocks)


def _shape(source: Any) -> list[int]:
    return list(source.shape) if isinstance(source, Tensor) else source.get_shape()
