"""The layout of the weights of Qwen3-VL and Qwen3.5."""

from collections.abc import Mapping
from typing import Any, TypeVar

from mstar.layers import Weights
from mstar.model.common.decoder.network import Decoder
from mstar.model.common.qwen_vision.config import LanguageConfig, Preprocessing, VisionConfig
from mstar.model.common.qwen_vision.network import VisionTower

D = TypeVar("D", bound=Decoder)

# The last is a draft head for speculative decoding.
_TEXT, _VISION, _DRAFT = "model.language_model.", "model.visual.", "mtp."
_MERGER_NAMES = {
    ".wide.": ".linear_fc1.",
    ".out.": ".linear_fc2.",
    "merger_list.": "deepstack_merger_list.",
}


def load_decoder(
    kind: type[D],
    config: LanguageConfig,
    weights: Weights,
    rename: Mapping[str, str] = {},
    **options: Any,
) -> D:
    """A text-only checkpoint may have either prefix, by how it was made."""
    body = "model." if weights.has("model.norm.weight") else _TEXT
    return kind.load(config, weights, body, ignore=(_VISION, _DRAFT), rename=rename, **options)


def load_tower(config: VisionConfig, preprocessing: Preprocessing, weights: Weights) -> VisionTower:
    others = (_TEXT, "lm_head.", _DRAFT)
    return VisionTower(config, preprocessing).load(weights, _VISION, _MERGER_NAMES, others)
