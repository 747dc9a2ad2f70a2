"""Text, pictures and videos in, text out."""

from mstar import graph
from mstar.model.common.qwen_vision.model import ViewModel
from mstar.model.common.qwen_vision.positions import AXES
from mstar.model.qwen3_5.config import Qwen35Config


class Qwen35(ViewModel):
    default_weights = "Qwen/Qwen3.5-0.8B"
    config_type = Qwen35Config

    def declare_llm(self, config: Qwen35Config) -> graph.TokenNode:
        text = config.text_config
        attn = text.attention(layers=text.layer_types.count("full_attention"), position_axes=AXES)
        return graph.TokenNode(
            "LLM",
            graph.lazy("mstar.model.qwen3_5.network:load_hybrid", text),
            [attn, text.state()],
            vocab_size=text.vocab_size,
            parallel=("tp", "ep") if text.experts else ("tp",),
        )


class Qwen35Moe(Qwen35):
    default_weights = "Qwen/Qwen3.5-35B-A3B"
