"""What a request may choose for the Thinker, the Talker and the code predictor."""

from typing import Annotated, Any

from msgspec import Meta, structs

from mstar.graph import BadRequest, ChatOptions, Options, Sampling
from mstar.graph.options import (
    OutputLength,
    RepetitionPenalty,
    Temperature,
    TopK,
    TopP,
    first_given,
)
from mstar.model.qwen3_omni.config import TalkerDefaults

# The checkpoint states none for the Thinker or the code predictor.
_THINKER_DEFAULTS = {"temperature": 0.7, "top_p": 0.9}
_PREDICTOR_TEMPERATURE, _PREDICTOR_TOP_K, _PREDICTOR_TOP_P = 1.0, 50, 0.8


class OmniOptions(ChatOptions, kw_only=True):
    """The usual sampling options are the Thinker's."""

    thinker_temperature: Temperature | None = None
    thinker_top_p: TopP | None = None
    video_fps: Annotated[float, Meta(gt=0, le=60)] = 2.0
    max_video_frames: Annotated[int, Meta(ge=1, le=256)] = 64
    use_audio_in_video: bool = False
    voice: str | None = None
    # True speaks the text itself, and False a reply to it.
    read_aloud: bool | None = None
    talker_max_output_tokens: OutputLength | None = None
    talker_temperature: Temperature | None = None
    talker_top_k: TopK | None = None
    talker_top_p: TopP | None = None
    talker_repetition_penalty: RepetitionPenalty | None = None
    code_predictor_temperature: Temperature | None = None
    code_predictor_top_k: TopK | None = None
    code_predictor_top_p: TopP | None = None

    @classmethod
    def output_of(cls, name: str) -> str | None:
        if name in (*OF_SPEECH, "read_aloud"):
            return "audio"
        return None if name in _OF_READING else "text"


_FIELDS = OmniOptions.__struct_fields__
OF_SPEECH = ("voice", *(n for n in _FIELDS if n.startswith(("talker_", "code_predictor_"))))
# In reading aloud these are the Talker's, as they are in a model that only speaks.
_LENT = ("max_output_tokens", "temperature", "top_k", "top_p", "repetition_penalty")
_OF_READING = (*Options.__struct_fields__, *OF_SPEECH, *_LENT, "read_aloud", "ignore_eos")


def _either(options: OmniOptions, name: str, alias: str) -> Any:
    values = {getattr(options, name), getattr(options, alias)} - {None}
    if len(values) > 1:
        raise BadRequest(f"{name} and {alias} disagree")
    return next(iter(values), None)


def for_thinker(options: OmniOptions) -> OmniOptions:
    chosen = {
        name: first_given(_either(options, name, f"thinker_{name}"), default)
        for name, default in _THINKER_DEFAULTS.items()
    }
    return structs.replace(options, **chosen)


def for_reading(options: OmniOptions) -> OmniOptions:
    reason = "is for the Thinker, which reading aloud does not run; set read_aloud to false"
    options.refuse((name for name in _FIELDS if name not in _OF_READING), reason)
    chosen = {f"talker_{name}": _either(options, name, f"talker_{name}") for name in _LENT}
    return structs.replace(options, **chosen)


def for_talker(options: OmniOptions, defaults: TalkerDefaults) -> tuple[Sampling, Sampling]:
    """For a frame's first code, and for its others."""
    temperature = first_given(options.talker_temperature, defaults.talker_temperature)
    return Sampling(
        temperature=temperature,
        top_k=max(0, first_given(options.talker_top_k, defaults.talker_top_k)),
        top_p=first_given(options.talker_top_p, defaults.talker_top_p),
        repetition_penalty=first_given(
            options.talker_repetition_penalty, defaults.talker_repetition_penalty
        ),
    ), Sampling(
        # A greedy Talker makes the predictor greedy too, as in transformers.
        temperature=first_given(
            options.code_predictor_temperature, _PREDICTOR_TEMPERATURE * bool(temperature)
        ),
        top_k=max(0, first_given(options.code_predictor_top_k, _PREDICTOR_TOP_K)),
        top_p=first_given(options.code_predictor_top_p, _PREDICTOR_TOP_P),
    )
