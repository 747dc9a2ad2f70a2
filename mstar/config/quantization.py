"""Reads a checkpoint's `quantization_config`, and refuses the schemes that mstar cannot load."""

import re
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec import Struct

_SUPPORTED = (
    "mstar loads FP8 and 4-bit weights, in the layouts fp8, awq, gptq and compressed-tensors"
)
_ACTIVATIONS = (
    "activations keep the engine's dtype, so the checkpoint's FP8 rounding is not applied"
)
_KV_CACHE = "the KV cache keeps the engine's dtype, so the checkpoint's KV scales are not applied"
_ANY, _HEAD = "", r"(^|\.)lm_head$"


class Format(NamedTuple):
    """How one matrix is stored."""

    layout: Literal["fp8", "awq", "gptq", "gptq_v2", "pack-quantized"]
    # The outputs and the inputs that share a scale. 0 stands for all of them.
    block: tuple[int, int]
    symmetric: bool = True
    # Whether a stored index assigns the inputs to their groups.
    act_order: bool = False

    def __str__(self) -> str:
        rows, inputs = self.block
        scope = f"in groups of {inputs}" if rows == 1 else f"in {rows} x {inputs} blocks"
        scope = scope if inputs else "per channel" if rows else "per tensor"
        return f"{'FP8' if self.layout == 'fp8' else f'4-bit {self.layout}'} {scope}"


class Scheme(NamedTuple):
    """The stored tensors show which matrices are quantized. `rules` tell where there are none."""

    # The first pattern that is found in a matrix's name gives its format, or None if it is plain.
    rules: list[tuple[re.Pattern[str], Format | None]]
    # Unless told otherwise, AWQ's and GPTQ's tools quantize a decoder's layers and nothing else.
    only_decoder: bool = False
    # What the config asks for and mstar does at a higher precision.
    notes: tuple[str, ...] = ()

    @property
    def formats(self) -> list[Format]:
        return list(dict.fromkeys(form for _, form in self.rules if form))

    def format_of(self, name: str) -> Format | None:
        return next((form for pattern, form in self.rules if pattern.search(name)), None)


def read_scheme(config: Any) -> Scheme:
    """Raises a ValueError with the cause."""
    try:
        match msgspec.convert(config, dict).get("quant_method"):
            case str(method) if method.lower() in _READERS:
                return msgspec.convert(config, _READERS[method.lower()]).scheme()
            case None:
                raise ValueError("it names no quant_method")
            case method:
                raise ValueError(f"its quant_method is {method!r}")
    except (ValueError, msgspec.ValidationError, re.error) as error:
        raise ValueError(f"its quantization is not supported, as {error}. {_SUPPORTED}") from None


def _require(key: str, value: Any, *allowed: Any) -> None:
    if (value.lower() if isinstance(value, str) else value) not in allowed:
        raise ValueError(f"its {key} is {value!r}")


def _group(size: int | None) -> tuple[int, int]:
    if size is not None and size < 1:
        _require("group_size", size, -1)
    return 1, max(size or 0, 0)


def _block(sides: list[int] | str) -> tuple[int, int]:
    sizes = [int(side) for side in (sides.split("x") if isinstance(sides, str) else sides)]
    if len(sizes) != 2 or min(sizes) < 1:
        raise ValueError(f"its block size is {sides!r}")
    return sizes[0], sizes[1]


def _compiled(*rules: tuple[str, Format | None]) -> list[tuple[re.Pattern[str], Format | None]]:
    return [(re.compile(pattern), form) for pattern, form in rules]


class _Fp8(Struct):
    weight_block_size: list[int] | None = None
    fmt: str = "e4m3"
    expert_dtype: str = "fp8"
    kv_cache_scheme: Any = None
    ignored_layers: list[str] | None = None
    modules_to_not_convert: list[str] | None = None

    def scheme(self) -> Scheme:
        _require("fmt", self.fmt, "e4m3")
        _require("expert_dtype", self.expert_dtype, "fp8")
        block = _block(self.weight_block_size) if self.weight_block_size else (0, 0)
        names = [*(self.ignored_layers or ()), *(self.modules_to_not_convert or ())]
        # An entry is a name, a part of one, or a pattern.
        plain = [(rf"(^|\.)(?:{name.strip('*.')})(\.|$)", None) for name in names]
        rules = _compiled(*plain, (_HEAD, None), (_ANY, Format("fp8", block)))
        return Scheme(rules, notes=(_ACTIVATIONS, *[_KV_CACHE] * bool(self.kv_cache_scheme)))


class _Gptq(Struct, kw_only=True):
    """With GPTQModel's additions. Older tools used the second name of each pair."""

    bits: int | float | None = None
    w_bit: int = 4
    group_size: int | None = None
    q_group_size: int | None = None
    checkpoint_format: str | None = None
    format: str | None = None
    is_marlin_format: bool = False
    pack_dtype: str = "int32"
    sym: bool = True
    desc_act: bool = False
    lm_head: bool = False
    rotation: Any = None
    activation: Any = None
    modules_to_not_convert: list[str] | None = None
    modules_in_block_to_quantize: list[list[str] | str] | None = None
    # By pattern, other settings for some matrices. Those of a pattern after "-:" are plain.
    dynamic: dict[str, dict[str, Any]] | None = None

    def stored_as(self) -> Format:
        layout = "marlin" if self.is_marlin_format else self.checkpoint_format or self.format
        _require("checkpoint_format", layout, None, "gptq", "gptq_v2")
        is_v2 = str(layout).lower() == "gptq_v2"
        return Format("gptq_v2" if is_v2 else "gptq", self.block(), self.sym, self.desc_act)

    def block(self) -> tuple[int, int]:
        _require("number of bits", self.w_bit if self.bits is None else self.bits, 4)
        _require("pack_dtype", self.pack_dtype, "int32")
        _require("rotation", self.rotation, None)
        _require("activation scheme", self.activation, None)
        return _group(self.q_group_size if self.group_size is None else self.group_size)

    def scheme(self) -> Scheme:
        rules: list[tuple[str, Format | None]] = [] if self.lm_head else [(_HEAD, None)]
        rules += [(re.escape(name), None) for name in self.modules_to_not_convert or ()]
        for pattern, changes in (self.dynamic or {}).items():
            changed = msgspec.convert(msgspec.structs.asdict(self) | changes, type(self))
            form = None if pattern.startswith("-:") else changed.stored_as()
            rules.append((f"^(?:{pattern.removeprefix('-:').removeprefix('+:')})", form))
        steps = ([s] if isinstance(s, str) else s for s in self.modules_in_block_to_quantize or ())
        endings = [f"{re.escape(name)}$" for step in steps for name in step]
        rules += [(pattern, self.stored_as()) for pattern in (_HEAD, *(endings or [_ANY]))]
        return Scheme(_compiled(*rules), only_decoder=True)


class _Awq(_Gptq, kw_only=True):
    version: str | None = None
    backend: str | None = None
    zero_point: bool = True

    def stored_as(self) -> Format:
        _require("version", self.version or self.checkpoint_format or self.format, None, "gemm")
        if self.backend == "llm-awq":
            raise ValueError("its backend is 'llm-awq'")
        return Format("awq", self.block(), not self.zero_point)


class _Arguments(Struct):
    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: int | None = None
    block_structure: list[int] | str | None = None
    actorder: str | bool | None = None

    def __str__(self) -> str:
        return f"{self.type.lower()}{self.num_bits}"

    def stored_as(self) -> Format:
        _require("type of weights", str(self), "float8", "int4")
        strategy = self.strategy or ("group" if self.group_size else "tensor")
        _require("strategy", strategy, "tensor", "channel", "group", "block")
        block = {"tensor": (0, 0), "channel": (1, 0)}.get(strategy.lower(), _group(self.group_size))
        block = _block(self.block_structure) if self.block_structure else block
        if not self.symmetric and (str(self) == "float8" or block[0] != 1):
            raise ValueError(f"it has zero points for {self} weights by {strategy}")
        layout: Any = "fp8" if str(self) == "float8" else "pack-quantized"
        return Format(layout, block, self.symmetric, self.actorder in (True, "group", "dynamic"))


class _Group(Struct):
    targets: list[str]
    format: str | None = None
    weights: _Arguments | None = None
    input_activations: _Arguments | None = None
    output_activations: _Arguments | None = None


class _Sparsity(Struct):
    format: str = "dense"


class _CompressedTensors(Struct):
    config_groups: dict[str, _Group] | None = None
    format: str | None = None
    ignore: list[str] | None = None
    kv_cache_scheme: Any = None
    sparsity_config: _Sparsity | None = None
    moe_sparsity_config: Any = None
    transform_config: dict[str, Any] | None = None

    def scheme(self) -> Scheme:
        _require("sparsity format", (self.sparsity_config or _Sparsity()).format, "dense")
        _require("moe_sparsity_config", self.moe_sparsity_config or None, None)
        if self.transform_config:
            raise ValueError("it has a transform_config")
        targets: dict[str, Format] = {}
        notes = dict.fromkeys([_KV_CACHE] * bool(self.kv_cache_scheme))
        for group in (self.config_groups or {}).values():
            if group.weights:
                form = group.weights.stored_as()
                packed = form.layout != "fp8"
                names = ["pack-quantized"] if packed else ["float-quantized", "naive-quantized"]
                _require("format", group.format or self.format, "mixed-precision", *names)
                targets |= dict.fromkeys(group.targets, form)
            for activations in filter(None, (group.input_activations, group.output_activations)):
                _require("type of activations", str(activations), "float8")
                notes[_ACTIVATIONS] = None
        # Names come before patterns, and patterns before classes.
        ordered = sorted(targets, key=lambda target: (target == "Linear", target.startswith("re:")))
        plain = [(_pattern_of(name), None) for name in self.ignore or ()]
        rules = _compiled(*plain, *((_pattern_of(name), targets[name]) for name in ordered))
        return Scheme(rules, notes=tuple(notes))


def _pattern_of(target: str) -> str:
    if target.startswith("re:"):
        return f"^(?:{target.removeprefix('re:')})"
    # transformers' modules may lie under a "model." that the stored keys lack.
    return _ANY if target == "Linear" else rf"(^|\.){re.escape(target.removeprefix('model.'))}$"


_READERS: dict[str, type[_Fp8 | _Gptq | _CompressedTensors]] = {
    "fp8": _Fp8,
    "gptq": _Gptq,
    "awq": _Awq,
    "compressed-tensors": _CompressedTensors,
    "sparseml": _CompressedTensors,
}
