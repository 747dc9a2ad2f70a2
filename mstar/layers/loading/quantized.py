"""Reads the matrices of a quantized checkpoint: FP8, AWQ, GPTQ and compressed-tensors."""

import zlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from mstar.config.quantization import Format, Scheme
from mstar.errors import StartupError
from mstar.layers.loading.files import shape_of
from mstar.layers.quantization.packed import Codes

# The scales of activations and of the KV cache, which both keep the engine's dtype.
UNUSED_ENDINGS = tuple(
    f".{of}_{what}"
    for of in ("input", "output", "activation", "q", "k", "v", "kv", "prob")
    for what in ("scale", "zero_point")
)
# What follows a matrix's name in its keys: for its values, scales, zero points and inputs' groups.
_GPTQ_KEYS = ("qweight", "scales", "qzeros", "g_idx")
_PACKED_KEYS = (
    "weight_packed",
    "weight_scale",
    "weight_zero_point",
    "weight_g_idx",
    "weight_shape",
)
_FP8_KEYS = [
    ("weight", scales, *_PACKED_KEYS[2:]) for scales in ("weight_scale_inv", "weight_scale")
]
# Which four bits of a word hold each of eight outputs.
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]

Index = tuple[slice, slice]


def keys_of(name: str, tensors: Mapping[str, Any]) -> list[str]:
    """The keys that stand for the matrix NAME.weight, if it is stored quantized."""
    stem = name.removesuffix("weight")
    for endings in (_GPTQ_KEYS, _PACKED_KEYS, *_FP8_KEYS) if stem != name else ():
        if stem + endings[endings[0] == "weight"] in tensors:
            return [stem + ending for ending in endings]
    return []


class StoredMatrix:
    """One quantized [outputs, inputs] matrix of a checkpoint."""

    def __init__(
        self, name: str, shape: tuple[int, ...], tensors: Mapping[str, Any], scheme: Scheme
    ) -> None:
        self._name, self._shape, self._tensors = name.removesuffix(".weight"), shape, tensors
        self._values, self._scales, self._zeros, self._groups, *_ = keys_of(name, tensors)
        # GPTQ and AWQ store everything as [inputs, outputs].
        self._transposed = self._values.endswith("qweight")
        self._format = self._find_format(scheme)

    def read(self, own: Index, device: torch.device) -> Codes:
        """Reads little more than the part that is asked for."""
        rows, inputs = (range(size)[part] for size, part in zip(self._shape, own, strict=True))
        own = slice(rows.start, rows.stop), slice(inputs.start, inputs.stop)
        scales = self._get(self._scales)[...].to(device)
        scales = scales.T if self._transposed else scales
        if not (scales.is_floating_point() and (scales := scales.float()).isfinite().all()):
            raise StartupError(f"{self._scales} is not all finite floating-point numbers")
        grid = _grid(self._shape, self._format)
        scales = scales.reshape(grid)[_blocks(rows, self._format.block[0]).to(device)]
        groups = self._read_groups(grid[1])[own[1]]
        if self._format.layout == "fp8":
            return Codes(
                "e4m3", self._read_fp8(own, device), scales, groups if grid[1] > 1 else None
            )
        axis = int(self._format.layout != "awq")
        codes = self._read_nibbles(self._values, self._shape, axis, own, device)
        return Codes("int4", codes, scales, groups, self._read_zeros(grid[1], own[0], scales))

    def _find_format(self, scheme: Scheme) -> Format:
        """The config's names need not be those of the keys, so any of its formats may fit."""
        layouts = {"qweight": ("awq", "gptq", "gptq_v2"), "weight_packed": ("pack-quantized",)}
        fitting = layouts.get(self._values.rpartition(".")[2], ("fp8",))
        named = scheme.format_of(self._name)
        formats = [f for f in (named, *scheme.formats) if f and f.layout in fitting]
        if formats and fitting == ("fp8",):
            formats += [Format("fp8", (1, 0)), Format("fp8", (0, 0))]
        if not formats or len(self._shape) != 2:
            raise StartupError(f"the quantization_config does not describe {self._values}")
        stored = shape_of(self._get(self._scales))[:: -1 if self._transposed else 1]
        for candidate in formats:
            if _grid(self._shape, candidate) == (*stored, 1, 1)[: max(len(stored), 2)]:
                return candidate
        raise StartupError(
            f"{self._scales} has shape {shape_of(self._get(self._scales))}, which does not fit "
            f"{formats[0]} for a matrix of {list(self._shape)}"
        )

    def _get(self, key: str, shape: list[int] | None = None) -> Any:
        if key not in self._tensors:
            raise StartupError(f"the checkpoint lacks {key}")
        if shape is not None and (found := shape_of(self._tensors[key])) != shape:
            raise StartupError(f"{key} has shape {found}, but the config implies {shape}")
        return self._tensors[key]

    def _read_fp8(self, own: Index, device: torch.device) -> Tensor:
        values = self._get(self._values, list(self._shape))[own]
        if values.dtype != torch.float8_e4m3fn:
            raise StartupError(f"{self._values} has scales, but is {values.dtype} and not E4M3")
        if self._zeros in self._tensors and self._get(self._zeros)[...].float().any():
            raise StartupError(f"{self._zeros} is not zero, as it must be for FP8")
        if ((codes := values.view(torch.uint8).to(device)) & 0x7F == 0x7F).any():
            raise StartupError(f"the weight {self._values} holds NaN")
        return codes

    def _read_groups(self, count: int) -> Tensor:
        if self._format.act_order or self._groups in self._tensors:
            groups = self._get(self._groups, [self._shape[1]])[...].long().cpu()
            # compressed-tensors has filled an unused index with -1.
            if self._format.act_order or (groups != -1).any():
                if not 0 <= groups.min() <= groups.max() < count:
                    raise StartupError(f"{self._groups} names a group that has no scale")
                return groups
        return _blocks(range(self._shape[1]), self._format.block[1])

    def _read_zeros(self, groups: int, rows: slice, scales: Tensor) -> Tensor:
        shape, own = (self._shape[0], groups), (rows, slice(0, groups))
        if self._format.symmetric and self._zeros not in self._tensors:
            return torch.full_like(scales, 8, dtype=torch.uint8)
        if not self._transposed and shape_of(self._get(self._zeros)) == list(shape):
            # Earlier releases of compressed-tensors left them unpacked.
            return (self._get(self._zeros)[own] + 8).to(scales.device, torch.uint8)
        return self._read_nibbles(self._zeros, shape, 0, own, scales.device)

    def _read_nibbles(
        self, key: str, shape: tuple[int, ...], axis: int, own: Index, device: torch.device
    ) -> Tensor:
        """Part of a matrix of `shape` that has eight values along `axis` in each int32."""
        sizes, index, (start, stop) = list(shape), list(own), (own[axis].start, own[axis].stop)
        sizes[axis], index[axis] = -(-shape[axis] // 8), slice(start // 8, -(-stop // 8))
        step = -1 if self._transposed else 1
        words = self._get(key, sizes[::step])[tuple(index[::step])].to(device)
        if words.dtype != torch.int32:
            raise StartupError(f"{key} is {words.dtype}, and not int32")
        if key == self._zeros and self._format.layout == "gptq":
            # The first version stores each zero point less one, and a 0 borrows from the next.
            words = words + 0x11111111
        words = (words.T if self._transposed else words).movedim(axis, 1)
        halves = words.clone(memory_format=torch.contiguous_format).view(torch.uint8)
        values = torch.stack([halves & 15, halves >> 4], dim=2).view(len(words), -1, 8)
        values = (values[..., _AWQ_PLACES] if self._format.layout == "awq" else values).flatten(1)
        return values[:, start % 8 :][:, : stop - start].movedim(1, axis)


def _grid(shape: tuple[int, ...], form: Format) -> tuple[int, ...]:
    """How many scales there are down and across. The last of each may cover less."""
    return tuple(-(-size // (side or size)) for size, side in zip(shape, form.block, strict=True))


def _blocks(places: range, side: int) -> Tensor:
    indices = torch.arange(places.start, places.stop, device="cpu")
    return indices // side if side else indices.zero_()


def random_codes(
    name: str, shape: tuple[int, ...], own: Index, form: Format, device: torch.device
) -> Codes:
    """With the spread of plain random weights, and seeded by name as they are."""
    grid, is_fp8 = _grid(shape, form), form.layout == "fp8"
    values, scales = torch.empty(shape, dtype=torch.float32), torch.empty(grid, dtype=torch.float32)
    if device.type != "meta":
        generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
        values.normal_(generator=generator).clamp_(-3.5, 3.5)
        scales.uniform_(0.25, 0.75, generator=generator).mul_(shape[1] ** -0.5)
    scales = scales[_blocks(range(shape[0]), form.block[0])[own[0]].to(device)]
    groups, values = _blocks(range(shape[1]), form.block[1]), 2 * values[own]
    if form.act_order:
        generator = torch.Generator("cpu").manual_seed(0)
        groups = groups[torch.randperm(len(groups), generator=generator, device="cpu")]
    if is_fp8:
        codes = values.to(torch.float8_e4m3fn).view(torch.uint8)
        return Codes("e4m3", codes, scales, groups[own[1]] if grid[1] > 1 else None)
    zeros = torch.full_like(scales, 8, dtype=torch.uint8)
    return Codes("int4", (values + 8.5).to(torch.uint8), scales, groups[own[1]], zeros)
