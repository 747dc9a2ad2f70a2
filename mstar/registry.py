"""Finds a model family by name, or from a checkpoint's config."""

import pkgutil
from collections.abc import Mapping
from importlib.metadata import entry_points
from typing import Any

from mstar.config.strict import describe_unknown
from mstar.errors import ConfigError
from mstar.graph import Model

ENTRY_POINT_GROUP = "mstar.models"

# It serves any decoder that transformers has, and refuses other models with the cause.
FALLBACK = "transformers"

_BUILT_IN = {
    "bagel": "mstar.model.bagel.model:Bagel",
    "kokoro": "mstar.model.kokoro.model:Kokoro",
    "llama": "mstar.model.llama.model:Llama",
    "nemotron_duplex": "mstar.model.nemotron_duplex.model:NemotronDuplex",
    "orpheus": "mstar.model.orpheus.model:Orpheus",
    "pi05": "mstar.model.pi05.model:Pi05",
    "qwen2": "mstar.model.llama.model:Qwen2",
    "qwen3": "mstar.model.llama.model:Qwen3",
    "qwen3_5": "mstar.model.qwen3_5.model:Qwen35",
    "qwen3_5_moe": "mstar.model.qwen3_5.model:Qwen35Moe",
    "qwen3_asr": "mstar.model.qwen3_asr.model:Qwen3ASR",
    "qwen3_moe": "mstar.model.qwen3_moe.model:Qwen3Moe",
    "qwen3_omni": "mstar.model.qwen3_omni.model:Qwen3Omni",
    "qwen3_tts": "mstar.model.qwen3_tts.model:Qwen3TTS",
    "qwen3_vl": "mstar.model.qwen3_vl.model:Qwen3VL",
    "qwen3_vl_moe": "mstar.model.qwen3_vl.model:Qwen3VLMoe",
    "smolvlm": "mstar.model.smolvlm.model:SmolVLM",
    "transformers": "mstar.model.transformers.model:Transformers",
    "vjepa2": "mstar.model.vjepa2.model:VJepa2",
    "vjepa2_ac": "mstar.model.vjepa2_ac.model:VJepa2AC",
    "whisper": "mstar.model.whisper.model:Whisper",
    "whisper_large": "mstar.model.whisper.model:WhisperLarge",
    "whisper_large_v3_turbo": "mstar.model.whisper.model:WhisperLargeV3Turbo",
}
# The shipped config that `mstar serve` gives a family which does not fit on one usual GPU.
DEFAULT_LAYOUTS = {"qwen3_omni": "qwen3omni_2gpu"}
# Checkpoint model types that differ from their family's name.
_FAMILY_OF_TYPE = {
    "idefics3": "smolvlm",
    "qwen3_5_moe_text": "qwen3_5_moe",
    "qwen3_5_text": "qwen3_5",
    "qwen3_omni_moe": "qwen3_omni",
    "qwen3_vl_moe_text": "qwen3_vl_moe",
    "qwen3_vl_text": "qwen3_vl",
}
# For configs with no model type: a key that only that family's has.
_FAMILY_OF_KEY = {
    "istftnet": "kokoro",
    "paligemma_variant": "pi05",
    "_rnnt_merge_info": "nemotron_duplex",
}


def families() -> dict[str, str]:
    """Each family's name and the import path of its class."""
    return {entry.name: entry.value for entry in entry_points(group=ENTRY_POINT_GROUP)} | _BUILT_IN


def find_family(name: str) -> type[Model]:
    """`name` is a registered name, or an import path such as "package.module:Class"."""
    path = name if ":" in name else families().get(name)
    if path is None:
        raise ConfigError(describe_unknown("model", name, families()), key="model")
    try:
        family = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(f"cannot import model {name!r}: {error}", key="model") from error
    if not (isinstance(family, type) and issubclass(family, Model)):
        raise ConfigError(f"{path} is not a subclass of mstar.graph.Model")
    return family


def family_of_config(config: Mapping[str, Any]) -> str:
    """The family that serves the checkpoint with this config.json."""
    by_key = next((name for key, name in _FAMILY_OF_KEY.items() if key in config), None)
    model_type = str(config.get("model_type", by_key))
    name = _FAMILY_OF_TYPE.get(model_type, model_type)
    if name not in families() and "model_type" in config:
        return FALLBACK
    if name not in families():
        known = ", ".join(sorted(families()))
        raise ConfigError(f"no family serves model type {model_type!r}; the families are: {known}")
    return name


def family_with_default(weights: str) -> str | None:
    """The built-in family whose default these weights are. Orpheus's config only says "llama"."""
    return next((name for name in _BUILT_IN if find_family(name).default_weights == weights), None)
