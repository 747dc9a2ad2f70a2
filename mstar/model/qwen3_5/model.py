"""Text, pictures and videos in, text out."""

from typing import Any

from msgspec import Struct, field

from mstar import graph
from mstar.model.common.qwen_vision.model import ViewModel, ViewOptions, ViewPrompt
from mstar.model.common.qwen_vision.positions import AXES
from mstar.model.qwen3_5.config import Qwen35Config


class TemplateOptions(Struct):
    enable_thinking: bool | None = None


class Qwen35Options(ViewOptions, kw_only=True):
    # None leaves it to the chat template.
    enable_thinking: bool | None = None
    # Where the makers' examples put that option.
    chat_template_kwargs: TemplateOptions = field(default_factory=TemplateOptions)


class Qwen35(ViewModel):
    default_weights = "Qwen/Qwen3.5-0.8B"
    options_type = Qwen35Options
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

    def template_variables(self, request: graph.GenerateRequest) -> dict[str, Any]:
        thinks = _asks_to_think(request)
        # A grammar holds from the first token, so it leaves no room for thoughts.
        if thinks is None and _has_format(request):
            thinks = False
        return {} if thinks is None else {"enable_thinking": thinks}

    def prepare(self, request: graph.GenerateRequest, options: ViewOptions) -> ViewPrompt:
        thinks = _asks_to_think(request)
        if thinks is not None and request.raw_prompt is not None:
            raise graph.BadRequest(
                "enable_thinking is for the chat template, which a raw prompt skips"
            )
        if thinks and _has_format(request):
            raise graph.BadRequest(
                "enable_thinking cannot go with response_format: all of it is JSON"
            )
        return super().prepare(request, options)


class Qwen35Moe(Qwen35):
    default_weights = "Qwen/Qwen3.5-35B-A3B"


def _asks_to_think(request: graph.GenerateRequest) -> bool | None:
    places = request.options, request.options.get("chat_template_kwargs", {})
    choices = {place.get("enable_thinking") for place in places} - {None}
    if len(choices) > 1:
        raise graph.BadRequest("enable_thinking and chat_template_kwargs disagree")
    return choices.pop() if choices else None


def _has_format(request: graph.GenerateRequest) -> bool:
    return bool((request.options.get("response_format") or {}).get("type", "text") != "text")
