"""The flags of `vllm serve`. Some stand for config keys, and vllm_flags.yaml has the others."""

import argparse
import logging
import re
from collections.abc import Callable
from decimal import Decimal
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct, structs

from mstar.config.schema import EngineConfig, VllmArgs
from mstar.config.strict import convert_settings

log = logging.getLogger(__name__)

_DTYPES = {"half": "float16", "float": "float32"}
_QUANTIZATIONS = {"awq_marlin": "awq", "gptq_marlin": "gptq"}
# The flags whose values go into a top-level key as they are.
_KEYS = {
    "device": "device",
    "dtype": "dtype",
    "gpu_memory_utilization": "gpu_memory_fraction",
    "max_num_batched_tokens": "max_batch_tokens",
    "max_num_seqs": "max_concurrent_requests",
}


class OtherFlag(Struct):
    takes: Literal["any"] | list[str] | None = None
    advice: str = ""
    note: str = ""
    short: str = ""


OTHER_FLAGS = msgspec.yaml.decode(
    Path(__file__).with_suffix(".yaml").read_bytes(), type=dict[str, OtherFlag]
)


def add_vllm_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("vLLM's flags", "These replace the config's settings.")

    def flag(name: str, *short: str, **settings: Any) -> None:
        group.add_argument(*short, f"--{name}", **settings)
        if "-" in name:
            # vLLM takes underscores too.
            settings.update(help=argparse.SUPPRESS, default=argparse.SUPPRESS)
            group.add_argument(f"--{name.replace('-', '_')}", **settings)

    flag("max-model-len", type=_length, help="the most tokens in a prompt and its output, as in 8k")
    flag("tensor-parallel-size", "-tp", type=_count, help="the GPUs to shard the model over")
    flag("data-parallel-size", "-dp", type=_count, help="how many replicas to run")
    flag("enable-expert-parallel", "-ep", action="store_true", help="give ranks whole experts")
    flag("gpu-memory-utilization", type=_fraction, help="the share of its GPU that a worker uses")
    flag(
        "quantization",
        "-q",
        type=_spelt(_QUANTIZATIONS),
        choices=("fp8", "awq", "gptq", "compressed-tensors", "none"),
        help="fp8 quantizes the weights as they load; the others must match the checkpoint",
    )
    dtypes = ("auto", "bfloat16", "float16", "float32")
    flag("dtype", type=_spelt(_DTYPES), choices=dtypes, help="the type of weights and activations")
    flag("device", choices=("auto", "cuda", "cpu"), help="where the model runs")
    flag("max-num-seqs", type=_count, help="how many requests run at once")
    flag("max-num-batched-tokens", type=_count, help="the prefill token budget of one step")
    flag("block-size", type=_count, help="the tokens in a page of the KV cache")
    flag("enforce-eager", action="store_true", help="capture no CUDA graphs")
    flag("enable-prefix-caching", action="store_true", help="reuse cached prefixes (the default)")
    flag("no-enable-prefix-caching", action="store_true", help="reuse no cached prefixes")
    for name, other in OTHER_FLAGS.items():
        flag(
            name,
            *filter(None, [other.short]),
            action=_CheckOtherFlag,
            const=name,
            nargs=None if other.takes else "?" if other.advice else 0,
            dest="other_vllm_flags",
            default=argparse.SUPPRESS,
            help=argparse.SUPPRESS,
        )


def apply_vllm_flags(arguments: argparse.Namespace, config: EngineConfig) -> None:
    given = vars(arguments)
    for name, key in _KEYS.items():
        if given[name] is not None:
            setattr(config, key, given[name])
    config.cuda_graphs &= not arguments.enforce_eager
    args = {name: given[name] for name in VllmArgs.__struct_fields__ if given[name]}
    if arguments.no_enable_prefix_caching:
        args["enable_prefix_caching"] = False
    if arguments.quantization == "none":
        args["quantization"] = None
    config.vllm_args = convert_settings(structs.asdict(config.vllm_args) | args, VllmArgs)
    for name in given.get("other_vllm_flags", ()):
        if note := OTHER_FLAGS[name].note:
            log.warning("--%s has no effect: %s", name, note)


class _CheckOtherFlag(argparse.Action):
    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: Any,
        values: Any,
        option_string: Any = None,
    ) -> None:
        flag = OTHER_FLAGS[self.const]
        if flag.advice and values not in (flag.takes or ()):
            shown = f"{option_string} {values}" if flag.takes else option_string
            parser.error(f"{shown} is not supported; {flag.advice}")
        vars(namespace).setdefault(self.dest, []).append(self.const)


def _spelt(others: dict[str, str]) -> Callable[[str], str]:
    return lambda text: others.get(text.lower(), text.lower())


def _count(text: str) -> int:
    """As in vLLM, 8k is 8,000 and 8K is 8,192."""
    if found := re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?)([kmgKMG]?)", text.strip()):
        power = " kmg".index(found[2].lower())
        count = Decimal(found[1]) * (1024 if found[2].isupper() else 1000) ** power
        if 1 <= count < 2**62 and count == int(count):
            return int(count)
    raise argparse.ArgumentTypeError("must be a positive whole number, such as 4096, 4k or 4K")


def _length(text: str) -> int | None:
    """vLLM's words for as many as fit, which is the default."""
    return None if text.strip().lower() in ("auto", "-1") else _count(text)


def _fraction(text: str) -> float:
    if not 0 < float(text) <= 1:
        raise argparse.ArgumentTypeError("must be above 0 and at most 1")
    return float(text)
