"""The language model: Qwen3's decoder, with DeepStack."""

from mstar.layers import Weights
from mstar.model.common.qwen_vision.config import LanguageConfig
from mstar.model.common.qwen_vision.deepstack import DeepStackDecoder
from mstar.model.common.qwen_vision.loading import load_decoder


def load_llm(config: LanguageConfig, taps: int, weights: Weights) -> DeepStackDecoder:
    return load_decoder(DeepStackDecoder, config, weights, taps=taps)
