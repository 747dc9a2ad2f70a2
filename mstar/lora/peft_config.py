"""Reads an adapter_config.json, and refuses the PEFT features that mstar lacks."""

import contextlib
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any, Self

import regex
from msgspec import Meta, Struct

from mstar.config.schema import LoRARank
from mstar.errors import StartupError
from mstar.processing.checkpoint import Checkpoint

CONFIG_FILE = "adapter_config.json"
# In PEFT's order of preference.
WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")

# These describe an adapter or its training. Any other key that is set would change the result.
_INERT_KEYS = (
    "auto_mapping", "base_model_name_or_path", "revision", "task_type", "inference_mode", "peft_",
    "lora_dropout", "lora_dtype", "lorap_", "megatron_", "merge_weights", "runtime_config",
    "qalora_group_size", "loftq_config", "eva_config", "corda_config", "astra_config",
    "lora_ga_config", "velora_config", "unsloth",
    # It describes the base's matrices. PEFT saves A and B the same way round in either case.
    "fan_in_fan_out",
)  # fmt: skip
_FEATURES = {
    "use_dora": "DoRA",
    "modules_to_save": "fully trained modules",
    "bias": "trained biases",
    "lora_bias": "trained biases",
    "alora_invocation_tokens": "activated LoRA",
    "trainable_token_indices": "trained token embeddings",
    "target_parameters": "LoRA on bare parameters such as experts",
    "layer_replication": "replicated layers",
}
# The others, such as PiSSA, take the adapter's first value out of the base's weights.
_PLAIN_INITS = (True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora")
_MATCH_SECONDS = 1

_Alpha = Annotated[float, Meta(ge=-1e9, le=1e9)]


class PeftConfig(Struct, kw_only=True):
    r: LoRARank = 8
    lora_alpha: _Alpha = 8
    use_rslora: bool | None = None
    rank_pattern: dict[str, LoRARank] | None = None
    alpha_pattern: dict[str, _Alpha] | None = None
    target_modules: list[str] | str | None = None
    exclude_modules: list[str] | str | None = None
    layers_to_transform: list[int] | int | None = None
    layers_pattern: list[str] | str | None = None
    # PEFT then adds the layers that are tied to a target, without naming them.
    ensure_weight_tying: bool | None = None

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Raises `StartupError`, as the other methods do."""
        checkpoint = Checkpoint(folder)
        content: dict[str, Any] = checkpoint.read(CONFIG_FILE, dict)
        if (kind := content.get("peft_type", "LORA")) != "LORA":
            raise StartupError(f"its peft_type is {kind!r:.40}, and only 'LORA' is supported")
        if (start := content.pop("init_lora_weights", None)) not in _PLAIN_INITS:
            raise StartupError(
                f"its init_lora_weights is {start!r:.40}, which changes the base's weights too; "
                "convert it to a plain LoRA adapter, or merge it into the base"
            )
        for key, value in content.items():
            is_known = key in cls.__struct_fields__ or key.startswith(_INERT_KEYS)
            if value and value != "none" and not is_known:
                feature = f" ({_FEATURES[key]})" if key in _FEATURES else ""
                raise StartupError(
                    f"it sets {key:.80}{feature}, which is not supported; merge it into the base"
                )
        return checkpoint.convert(CONFIG_FILE, content, cls)

    @property
    def largest_rank(self) -> int:
        return max([self.r, *(self.rank_pattern or {}).values()])

    def rank_of(self, module: str) -> int:
        return _look_up(self.rank_pattern, module, self.r)

    def scale_of(self, module: str) -> float:
        rank = self.rank_of(module)
        alpha = _look_up(self.alpha_pattern, module, self.lora_alpha)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def targets(self, module: str) -> bool:
        """Whether PEFT would load this module's tensors."""
        named, layers = self.target_modules, self.layers_to_transform
        if self.exclude_modules and _is_named(self.exclude_modules, module):
            return False
        if not named or named == "all-linear" or self.ensure_weight_tying:
            return True
        if isinstance(named, str) or module in named or layers in (None, []):
            return _is_named(named, module)
        lists = self.layers_pattern or r".*?\.[^.]*"
        lists = lists if isinstance(lists, str) else "|".join(lists)
        numbered = _match(rf"(?:.*?\.)??(?:{lists})\.(?P<index>\d+)\..*", module)
        wanted = layers if isinstance(layers, list) else [layers]
        return _is_named(named, module) and bool(numbered and int(numbered["index"]) in wanted)


def find_weight_file(folder: Path) -> Path:
    if name := next(filter(Checkpoint(folder).has, WEIGHT_FILES), None):
        return folder / name
    raise StartupError(f"{folder} has no {' or '.join(WEIGHT_FILES)}")


@contextlib.contextmanager
def naming_adapter(name: str, error: Callable[[str], Exception]) -> Iterator[None]:
    try:
        yield
    # The last two are for a download, and for a path that the system refuses.
    except (StartupError, OSError, ValueError) as fault:
        raise error(f"cannot load the adapter {name!r}: {fault}") from None


def _is_named(names: list[str] | str, module: str) -> bool:
    if isinstance(names, str):
        return bool(_match(names, module))
    return any(f".{module}".endswith(f".{name}") for name in names)


def _look_up(patterns: dict[str, Any] | None, module: str, default: Any) -> Any:
    matching = (v for key, v in (patterns or {}).items() if _match(rf"(.*\.)?({key})", module))
    return next(matching, default)


def _match(pattern: str, module: str) -> regex.Match[str] | None:
    try:
        return regex.fullmatch(pattern, module, timeout=_MATCH_SECONDS)
    except (regex.error, TimeoutError) as error:
        raise StartupError(f"its config's pattern {pattern!r:.80} fails: {error}") from None
