"""Text, pictures and videos in, text out."""

from typing import Any, ClassVar

from mstar import graph
from mstar.model.common.qwen_vision.config import LanguageConfig, ViewConfig
from mstar.model.common.qwen_vision.model import ViewModel
from mstar.model.common.qwen_vision.positions import AXES


class TextConfig(LanguageConfig, kw_only=True):
    model_types: ClassVar[tuple[str, ...]] = ("qwen3_vl_text", "qwen3_vl_moe_text")
    default_rope: ClassVar[dict[str, Any]] = {"mrope_section": [24, 20, 20]}


class Qwen3VLConfig(ViewConfig, kw_only=True):
    text_config: TextConfig


class Qwen3VL(ViewModel):
    default_weights = "Qwen/Qwen3-VL-2B-Instruct"
    config_type = Qwen3VLConfig

    def declare_llm(self, config: Qwen3VLConfig) -> graph.TokenNode:
        text, vision = config.text_config, config.vision_config
        taps = len(vision.deepstack_visual_indexes) if vision else 0
        return graph.TokenNode(
            "LLM",
            graph.lazy("mstar.model.qwen3_vl.network:load_llm", text, taps),
            [text.attention(position_axes=AXES)],
            vocab_size=text.vocab_size,
            parallel=("tp", "sp", "ep") if text.experts else ("tp", "sp"),
        )


class Qwen3VLMoe(Qwen3VL):
    default_weights = "Qwen/Qwen3-VL-30B-A3B-Instruct"
