"""What a Realtime `session.update` may set."""

import io
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
import soundfile
from msgspec import UNSET, Meta, Struct, UnsetType, field

from mstar.api.fields import Json, given_fields
from mstar.api.openai.speech import VoiceId, voice_name
from mstar.api.openai.transcription import Terms
from mstar.api.options import parse_options, set_option
from mstar.config.strict import convert
from mstar.errors import BadRequest
from mstar.graph import Model
from mstar.graph.speech import OPENAI_VOICES

_G711 = {"audio/pcmu": "ULAW", "audio/pcma": "ALAW"}
_G711_RATE = 8_000
# That of audio.input.format, and of tracing.metadata.model_kwargs.
_DEEPEST_GROUP = 3


class Format(Struct):
    type: Literal["audio/pcm", "audio/pcmu", "audio/pcma"] = "audio/pcm"
    rate: Annotated[int, Meta(ge=8_000, le=96_000)] | None = None

    def __post_init__(self) -> None:
        if self.type in _G711 and self.rate not in (None, _G711_RATE):
            raise ValueError(f"{self.type} has the rate {_G711_RATE}")
        self.rate = self.sample_rate

    @property
    def sample_rate(self) -> int:
        return self.rate or (_G711_RATE if self.type in _G711 else 24_000)

    def decode(self, data: bytes) -> np.ndarray:
        """16-bit samples."""
        if law := _G711.get(self.type):
            layout = {"format": "RAW", "subtype": law, "samplerate": _G711_RATE, "channels": 1}
            return soundfile.read(io.BytesIO(data), dtype="int16", **layout)[0]
        if len(data) % 2:
            raise BadRequest("the audio must be whole 16-bit samples")
        return np.frombuffer(data, "<i2")

    def encode(self, samples: np.ndarray) -> bytes:
        if law := _G711.get(self.type):
            soundfile.write(file := io.BytesIO(), samples, _G711_RATE, law, format="RAW")
            return file.getvalue()
        return samples.tobytes()


class _Detection(Struct, tag_field="type", kw_only=True):
    create_response: bool | None = None
    interrupt_response: bool | None = None


class ServerVad(_Detection, tag="server_vad"):
    threshold: Annotated[float, Meta(gt=0, lt=1)] = 0.5
    prefix_padding_ms: Annotated[int, Meta(ge=0, le=5_000)] = 300
    silence_duration_ms: Annotated[int, Meta(ge=0, le=10_000)] = 500
    idle_timeout_ms: int | UnsetType = UNSET


class _SemanticVad(_Detection, tag="semantic_vad"):
    """A duplex model's own sense of when to speak."""

    eagerness: Literal["auto", "low", "medium", "high"] = "auto"


class _Recogniser(Struct):
    model: str = ""
    language: str | None = None
    prompt: str = ""
    keywords: Terms | UnsetType = UNSET
    languages: Terms | UnsetType = UNSET
    delay: str | UnsetType = UNSET


class _Input(Struct):
    format: Format = field(default_factory=Format)
    transcription: _Recogniser | None = None
    turn_detection: ServerVad | _SemanticVad | None = None
    noise_reduction: Any = None


class _Output(Struct):
    format: Format = field(default_factory=Format)
    voice: str | VoiceId | None = None
    speed: float = 1.0


class _Audio(Struct):
    input: _Input = field(default_factory=_Input)
    output: _Output = field(default_factory=_Output)


class _Tracing(Struct):
    """Nothing is traced. Its metadata is the one free field that Dynamo's frontend passes on."""

    metadata: Any = field(default_factory=dict)
    # Labels that the frontend requires.
    workflow_name: str = ""
    group_id: str = ""


class _Session(Struct):
    type: Literal["realtime", "transcription"] = "realtime"
    # Only so that a client may send back the session that it was given.
    id: str = ""
    object: str = ""
    model: str = ""
    instructions: str = ""
    output_modalities: list[Literal["audio", "text"]] | None = None
    max_output_tokens: int | Literal["inf"] = "inf"
    audio: _Audio = field(default_factory=_Audio)
    include: list[Literal["item.input_audio_transcription.logprobs"]] = field(default_factory=list)
    tools: list[Any] = field(default_factory=list)
    tool_choice: Literal["auto", "none"] = "auto"
    # The model's own options, for which OpenAI's session has no place.
    model_kwargs: dict[str, Any] = field(default_factory=dict)
    tracing: _Tracing | Literal["auto"] | None = None
    parallel_tool_calls: bool | UnsetType = UNSET
    reasoning: dict[str, Any] | UnsetType = UNSET
    truncation: str | dict[str, Any] | UnsetType = UNSET
    prompt: dict[str, Any] | UnsetType = UNSET


def is_duplex(model: Model) -> bool:
    return (
        bool(model.client_streams)
        and "audio" in model.input_modalities
        and bool({"audio", "text"} & set(model.output_modalities))
    )


class Settings:
    """A session's fields in the engine's terms. Raises `BadRequest` for one that cannot be met."""

    def __init__(self, model: Model, given: dict[str, Any]) -> None:
        self._model, self._given = model, given
        session = self._session = convert(given, _Session, BadRequest, "session")
        heard, spoken = session.audio.input, session.audio.output
        recogniser = heard.transcription or _Recogniser()
        self.transcribes = session.type == "transcription" or not is_duplex(model)
        self._check_fit()
        self.ignored_hints = _take_unused_hints(session)
        self.model_name = recogniser.model or session.model
        self.input_format, self.output_format = heard.format, spoken.format
        self.detection = heard.turn_detection if type(heard.turn_detection) is ServerVad else None
        self.prompt = " ".join(filter(None, [session.instructions, recogniser.prompt]))
        offered = ["text"] if self.transcribes else model.output_modalities
        asked = session.output_modalities or ["audio" if "audio" in offered else "text"]
        # Speech comes with its transcript, where the model has one.
        self.modalities = [name for name in ("audio", "text") if name in offered]
        if not set(asked) <= set(offered):
            raise BadRequest(f"session.output_modalities may hold {', '.join(self.modalities)}")
        if "audio" not in asked:
            self.modalities = ["text"]
        limit, voice = session.max_output_tokens, spoken.voice and voice_name(spoken.voice)
        if voice in OPENAI_VOICES and "voice" not in model.options_type.__struct_fields__:
            # Clients must often name one, and it stands for the model's only voice.
            voice = None
        options = {
            "language": recogniser.language or None,
            "voice": voice,
            "speed": None if spoken.speed == 1 else spoken.speed,
            "max_output_tokens": None if limit == "inf" else limit,
        }
        labels = session.tracing.metadata if isinstance(session.tracing, _Tracing) else None
        traced = labels.get("model_kwargs", {}) if isinstance(labels, dict) else {}
        joined = given_fields(session.model_kwargs)
        for name, value in [
            *given_fields(traced, "model_kwargs").items(),
            *given_fields(options).items(),
        ]:
            set_option(joined, name, value, "model_kwargs")
        self.options = parse_options(model, joined)
        convert(self.options, model.options_type, BadRequest, "session")
        if voices := getattr(model, "voices", None):
            voices.resolve(self.options.get("voice"))

    def updated(self, changes: Any) -> "Settings":
        """Fields that an update leaves out keep their values, and a null clears one."""
        if not isinstance(changes, dict):
            raise BadRequest("session must be an object")
        return Settings(self._model, _merged(self._given, changes))

    def describe(self) -> dict[str, Any]:
        """The whole session, as `session.created` and `session.updated` give it."""
        session = msgspec.to_builtins(self._session)
        del session["id"], session["object"]
        audio = session["audio"]
        if self.transcribes:
            heard = {"input": audio["input"]}
            return {"type": "transcription", "audio": heard, "include": session["include"]}
        voices = getattr(self._model, "voices", None)
        default = voices.default if voices else OPENAI_VOICES[0]
        audio["output"]["voice"] = audio["output"]["voice"] or default
        return session | {"output_modalities": self.modalities[:1]}

    def transcription_fields(self) -> dict[str, Any]:
        """Those with which the transcription route would do a turn."""
        include = ["logprobs"] if self._session.include else []
        recogniser = self._session.audio.input.transcription or _Recogniser()
        hints = {"keywords": recogniser.keywords or [], "languages": recogniser.languages or []}
        fields = {"model": self.model_name, "prompt": self.prompt, "include": include}
        return fields | hints | self.options

    def _check_fit(self) -> None:
        session, heard = self._session, self._session.audio.input
        detection = heard.turn_detection
        if self.transcribes and "transcription" not in self._model.tasks:
            raise BadRequest("this model does not transcribe; session.type must be 'realtime'")
        if session.tools:
            raise BadRequest("session.tools must be empty: a realtime session calls no tools")
        if session.prompt:
            raise BadRequest("this server keeps no prompts; send session.instructions instead")
        if self.transcribes:
            if isinstance(detection, _SemanticVad):
                raise BadRequest("turn_detection must be 'server_vad' or null for a recogniser")
        elif heard.transcription or session.include:
            raise BadRequest("transcription of the input is for transcription sessions")
        elif detection and (
            False in (detection.create_response, detection.interrupt_response)
            or getattr(detection, "eagerness", "auto") != "auto"
        ):
            raise BadRequest(
                "this model decides when to speak and when to yield, so turn_detection cannot "
                "set eagerness, or turn off create_response or interrupt_response"
            )


def _take_unused_hints(session: _Session) -> Json:
    """They are cleared, so that the session describes only what is in effect."""
    heard, hints = session.audio.input, {}
    for owner, name, cleared in (
        (heard, "noise_reduction", None),
        (heard.transcription, "delay", UNSET),
        (heard.turn_detection, "idle_timeout_ms", UNSET),
        (session, "reasoning", UNSET),
        (session, "truncation", UNSET),
    ):
        if (value := getattr(owner, name, None)) and value != "disabled":
            hints[name] = value
            setattr(owner, name, cleared)
    return hints


def _merged(old: Any, changes: dict[str, Any], depth: int = 0) -> dict[str, Any]:
    """A format or a turn detection of another type has other fields, and so starts afresh."""
    merged = dict(old) if isinstance(old, dict) else {}
    if depth and changes.get("type", merged.get("type")) != merged.get("type"):
        merged = {}
    for name, value in changes.items():
        is_group = isinstance(value, dict) and depth < _DEEPEST_GROUP
        merged[name] = _merged(merged.get(name), value, depth + 1) if is_group else value
    return given_fields(merged)
