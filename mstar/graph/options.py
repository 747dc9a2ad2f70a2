"""The per-request options that models accept. A model adds its own by subclassing."""

from typing import Annotated

from msgspec import Meta, Struct, field

_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_TokenId = Annotated[int, Meta(ge=0, le=2**31 - 1)]
_Stop = Annotated[str, Meta(min_length=1, max_length=256)]


class Options(Struct, kw_only=True):
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    # False neither reads nor fills the prefix cache.
    prefix_cache: bool = True


class TextOptions(Options, kw_only=True):
    """Options left as None take the checkpoint's defaults."""

    max_output_tokens: Annotated[int, Meta(ge=1)] | None = None
    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    # Both 0 and -1 mean no limit, as clients send either.
    top_k: Annotated[int, Meta(ge=-1, le=2**31 - 1)] | None = None
    top_p: Annotated[float, Meta(gt=0, le=1)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    presence_penalty: _Penalty = 0.0
    frequency_penalty: _Penalty = 0.0
    logprobs: Annotated[int, Meta(ge=0, le=20)] | None = None
    ignore_eos: bool = False
    stop: _Stop | Annotated[list[_Stop], Meta(max_length=32)] = field(default_factory=list)
    stop_token_ids: Annotated[list[_TokenId], Meta(max_length=256)] = field(default_factory=list)
