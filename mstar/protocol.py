"""The plain data that goes into the engine and comes out of it."""

from typing import Any, Literal

from msgspec import Struct, field, structs

Detail = Literal["auto", "low", "high"]
# How many urgent requests may be admitted beyond `max_concurrent_requests`.
URGENT_PLACES = 16


class Media(Struct):
    """An encoded file: a picture, a recording or a video."""

    modality: str
    data: bytes
    name: str = ""
    detail: Detail = "auto"
    # Where the engine is to fetch `data` from. It clears this once it has.
    url: str = ""

    @property
    def label(self) -> str:
        """How error messages refer to this file."""
        return f"{self.modality} {self.name!r}" if self.name else f"the {self.modality}"


class ToolCall(Struct):
    id: str
    name: str
    # A JSON object, as text. It is incomplete in a call that was cut short.
    arguments: str


class Message(Struct):
    """One turn of a conversation."""

    role: str
    parts: list[str | Media]
    # The calls that an "assistant" turn made, or the one that a "tool" turn answers.
    tool_calls: list[ToolCall] = field(default_factory=list)
    tool_call_id: str | None = None
    # The chat template decides what the model sees of these.
    name: str | None = None
    reasoning_content: str | None = None


class GenerateRequest(Struct, kw_only=True):
    messages: list[Message] = field(default_factory=list)
    # Text or token ids that skip the chat template. `messages` then supplies only the media.
    raw_prompt: str | list[int] | None = None
    # None asks for the model's first output modality.
    output_modalities: list[str] | None = None
    options: dict[str, Any] = field(default_factory=dict)
    request_id: str | None = None
    # False leaves text as token ids, for frontends that detokenize themselves.
    detokenize: bool = True
    # What an engine in the prefill or encode role answered for this request.
    handoff: dict[str, Any] | None = None
    # One of `Engine.adapters`. None asks for the base model.
    adapter: str | None = None

    @property
    def media(self) -> list[Media]:
        return [part for turn in self.messages for part in turn.parts if isinstance(part, Media)]

    @property
    def text(self) -> str:
        """All text in the messages, joined by spaces."""
        parts = [part for turn in self.messages for part in turn.parts]
        return " ".join(part for part in parts if isinstance(part, str))


class TokenLogprobs(Struct, array_like=True):
    """Log-probabilities at one position, before temperature, penalties and masks."""

    chosen: float
    top: list[tuple[int, float]]


class Usage(Struct):
    prompt_tokens: int = 0
    completion_tokens: int = 0
    # Of the completion's. None except in a chat with a model that can reason.
    reasoning_tokens: int | None = None

    def as_dict(self) -> dict[str, Any]:
        counts: dict[str, Any] = {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": self.prompt_tokens + self.completion_tokens,
        }
        if self.reasoning_tokens is not None:
            counts["completion_tokens_details"] = {"reasoning_tokens": self.reasoning_tokens}
        return counts


class StepLoad(Struct, array_like=True):
    """One step, and the work that waited meanwhile. A past is the tokens already cached."""

    seconds: float
    prefills: int = 0
    prefill_tokens: int = 0
    prefill_past: int = 0
    decodes: int = 0
    decode_past: int = 0
    queued_prefills: int = 0
    queued_prefill_tokens: int = 0
    queued_decodes: int = 0
    queued_decode_past: int = 0


class Chunk(Struct):
    """A piece of output. The last chunk of a reply has `finish_reason` and `usage`."""

    modality: str
    data: bytes = b""
    metadata: dict[str, Any] = field(default_factory=dict)
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[TokenLogprobs] = field(default_factory=list)
    finish_reason: str | None = None
    stop_token: int | None = None
    usage: Usage | None = None
    # What the model wrote before its answer. The tokens and log-probabilities include it.
    reasoning: str = ""
    stop_logprobs: TokenLogprobs | None = None

    @property
    def text(self) -> str:
        return self.data.decode() if self.modality == "text" else ""

    @staticmethod
    def join_text(chunks: list["Chunk"]) -> "Chunk":
        """A whole text reply as one chunk. Lists in the metadata are joined too."""
        metadata: dict[str, Any] = {}
        for chunk in chunks:
            for name, value in chunk.metadata.items():
                metadata[name] = metadata.get(name, []) + value if type(value) is list else value
        return structs.replace(
            chunks[-1],
            metadata=metadata,
            data=b"".join(chunk.data for chunk in chunks),
            reasoning="".join(chunk.reasoning for chunk in chunks),
            token_ids=[token for chunk in chunks for token in chunk.token_ids],
            logprobs=[entry for chunk in chunks for entry in chunk.logprobs],
        )
