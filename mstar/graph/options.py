"""The per-request options that models accept. A model adds its own by subclassing."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from mstar.errors import BadRequest

Temperature = Annotated[float, Meta(ge=0, le=100)]
# Both 0 and -1 mean no limit, as clients send either.
TopK = Annotated[int, Meta(ge=-1, le=2**31 - 1)]
TopP = Annotated[float, Meta(gt=0, le=1)]
RepetitionPenalty = Annotated[float, Meta(ge=0.01, le=100)]
OutputLength = Annotated[int, Meta(ge=1, le=2**31 - 1)]
_MAX_BIAS = 100.0
_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_TokenId = Annotated[int, Meta(ge=0, le=2**31 - 1)]
_Stop = Annotated[str, Meta(min_length=1, max_length=256)]
_ToolName = Annotated[str, Meta(pattern=r"\A[A-Za-z0-9_.-]{1,64}\Z")]
_Choices = Annotated[list[str], Meta(min_length=1, max_length=16384)]
_Keywords = Annotated[dict[Annotated[str, Meta(max_length=64)], Any], Meta(max_length=32)]
_Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


def first_given(*values: Any) -> Any:
    return next(value for value in values if value is not None)


class Options(Struct, kw_only=True):
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    # False neither reads nor fills the prefix cache.
    prefix_cache: bool = True
    # Requests share cached prefixes only if they have the same salt.
    cache_salt: Annotated[str, Meta(min_length=1, max_length=1024)] | None = None
    # Lower is more urgent.
    priority: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] = 0

    @classmethod
    def output_of(cls, name: str) -> str | None:
        """The output modality that an option is for, if it is for only one of the model's."""
        return None

    def refuse(self, names: Iterable[str], reason: str) -> None:
        """For options that this request would ignore: raises if one is not at its default."""
        unset = type(self)()
        for name in names:
            if getattr(self, name) != getattr(unset, name):
                raise BadRequest(f"{name} {reason}")


class TextOptions(Options, kw_only=True):
    """Options left as None take the checkpoint's defaults."""

    max_output_tokens: Annotated[int, Meta(ge=1)] | None = None
    temperature: Temperature | None = None
    top_k: TopK | None = None
    top_p: TopP | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    repetition_penalty: RepetitionPenalty | None = None
    presence_penalty: _Penalty = 0.0
    frequency_penalty: _Penalty = 0.0
    logprobs: Annotated[int, Meta(ge=0, le=20)] | None = None
    ignore_eos: bool = False
    stop: _Stop | Annotated[list[_Stop], Meta(max_length=32)] = field(default_factory=list)
    stop_token_ids: Annotated[list[_TokenId], Meta(max_length=256)] = field(default_factory=list)


class CompletionOptions(TextOptions, kw_only=True):
    """vLLM's options for a reply that one prompt leads to, which a transcript is not."""

    min_tokens: Annotated[int, Meta(ge=0, le=2**31 - 1)] = 0
    # By token id. JSON's keys are strings.
    logit_bias: Annotated[dict[str, float], Meta(max_length=4096)] = field(default_factory=dict)
    prompt_logprobs: Annotated[int, Meta(ge=0, le=20)] | None = None
    skip_special_tokens: bool = True
    # By default only around a raw prompt, since a chat template writes its own.
    add_special_tokens: bool | None = None

    def token_biases(self, vocab_size: int) -> tuple[tuple[int, float], ...]:
        """`logit_bias`, clamped as in vLLM."""
        for key in self.logit_bias:
            if not (key.isdecimal() and len(key) < 11 and int(key) < vocab_size):
                raise BadRequest(
                    f"logit_bias takes token ids from 0 to {vocab_size - 1}, not {key[:40]!r}"
                )
        biases = self.logit_bias.items()
        return tuple((int(key), min(_MAX_BIAS, max(-_MAX_BIAS, bias))) for key, bias in biases)


class JsonSchema(Struct):
    schema: dict[str, Any]
    strict: bool | None = None
    # Labels for the client's own records.
    name: str | None = None
    description: str | None = None


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def __post_init__(self) -> None:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("the type 'json_schema' and the key 'json_schema' go together")


class Function(Struct):
    name: _ToolName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Struct):
    type: Literal["function"]
    function: Function


class _Named(Struct):
    name: _ToolName


class NamedTool(Struct):
    type: Literal["function"]
    function: _Named


class StructuredOutputs(Struct):
    """vLLM's. Exactly one of the first five gives the answer its form."""

    json: str | dict[str, Any] | None = None
    regex: str | None = None
    choice: _Choices | None = None
    grammar: str | None = None
    json_object: bool | None = None
    disable_any_whitespace: bool = False
    whitespace_pattern: str | None = None
    # There is one backend, and so nothing to fall back on.
    disable_fallback: bool = False
    disable_additional_properties: bool = False
    structural_tag: None = None

    def __post_init__(self) -> None:
        forms = (self.json, self.regex, self.choice, self.grammar, self.json_object or None)
        if sum(form is not None for form in forms) != 1:
            raise ValueError("give exactly one of json, regex, choice, grammar and json_object")
        if self.disable_additional_properties:
            raise ValueError("for disable_additional_properties, set additionalProperties: false")


class ChatOptions(CompletionOptions, kw_only=True):
    """For a model that writes free text, which these give a shape. They follow OpenAI and vLLM."""

    response_format: ResponseFormat | None = None
    tools: Annotated[list[Tool], Meta(max_length=128)] = field(default_factory=list)
    tool_choice: Literal["none", "auto", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
    structured_outputs: StructuredOutputs | None = None
    # vLLM's older names for those.
    guided_json: str | dict[str, Any] | None = None
    guided_regex: str | None = None
    guided_choice: _Choices | None = None
    guided_grammar: str | None = None
    # The rest is for the chat template. None leaves the choice to it.
    chat_template_kwargs: _Keywords | None = None
    enable_thinking: bool | None = None
    reasoning_effort: _Effort | None = None
    # None adds it unless the final message is continued.
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
