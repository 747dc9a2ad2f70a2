"""What a Realtime `session.update` may set."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from mstar.config.strict import convert
from mstar.errors import BadRequest
from mstar.graph import Model
from mstar.graph.speech import OPENAI_VOICES


class _Format(Struct):
    type: Literal["audio/pcm"] = "audio/pcm"
    rate: Annotated[int, Meta(ge=8_000, le=96_000)] = 24_000


class _Recogniser(Struct):
    model: str = ""
    language: str | None = None
    prompt: str = ""


class _Input(Struct):
    format: _Format = field(default_factory=_Format)
    transcription: _Recogniser | None = None
    turn_detection: Any = None


class _Output(Struct):
    format: _Format = field(default_factory=_Format)
    voice: str | None = None
    speed: float = 1.0


class _Audio(Struct):
    input: _Input = field(default_factory=_Input)
    output: _Output = field(default_factory=_Output)


class _Session(Struct):
    type: Literal["realtime", "transcription"] = "realtime"
    model: str = ""
    instructions: str = ""
    output_modalities: list[Literal["audio", "text"]] | None = None
    max_output_tokens: int | Literal["inf"] = "inf"
    audio: _Audio = field(default_factory=_Audio)
    tools: tuple[()] = ()
    tool_choice: Literal["auto", "none"] = "auto"


class Settings:
    """A session's fields in the engine's terms. Raises `BadRequest` for one that cannot be met."""

    def __init__(self, model: Model, given: dict[str, Any] | None = None) -> None:
        self._model, self._given = model, given or {}
        session = convert(self._given, _Session, BadRequest, "session")
        heard, spoken = session.audio.input, session.audio.output
        recogniser = heard.transcription or _Recogniser()
        self.transcribes = session.type == "transcription" or not model.client_streams
        if self.transcribes and "transcription" not in model.tasks:
            raise BadRequest("this model does not transcribe; session.type must be 'realtime'")
        if heard.transcription and not self.transcribes:
            raise BadRequest("session.audio.input.transcription is for transcription sessions")
        if heard.turn_detection is not None:
            raise BadRequest("turn_detection must be null; end a turn with a commit")
        self.input_rate, self.output_rate = heard.format.rate, spoken.format.rate
        self.prompt = " ".join(filter(None, [session.instructions, recogniser.prompt]))
        offered = ["text"] if self.transcribes else model.output_modalities
        asked = session.output_modalities or ["audio" if "audio" in offered else "text"]
        if not set(asked) <= set(offered):
            raise BadRequest(f"session.output_modalities may hold {', '.join(offered)}")
        # Speech comes with its transcript, where the model has one.
        self.modalities = [name for name in ("audio", "text") if name in offered]
        if "audio" not in asked:
            self.modalities = ["text"]
        limit, voice = session.max_output_tokens, spoken.voice
        if voice in OPENAI_VOICES and "voice" not in model.options_type.__struct_fields__:
            # Clients must often name one, and it stands for the model's only voice.
            voice = None
        options = {
            "language": recogniser.language,
            "voice": voice,
            "speed": None if spoken.speed == 1 else spoken.speed,
            "max_output_tokens": None if limit == "inf" else limit,
        }
        self.options = {name: value for name, value in options.items() if value is not None}
        convert(self.options, model.options_type, BadRequest, "session")

    def updated(self, changes: Any) -> "Settings":
        """Fields that an update leaves out keep their values, and a null clears one."""
        if not isinstance(changes, dict):
            raise BadRequest("session must be an object")
        return Settings(self._model, _merged(self._given, changes))


def _merged(old: Any, changes: dict[str, Any]) -> dict[str, Any]:
    merged = dict(old) if isinstance(old, dict) else {}
    for name, value in changes.items():
        merged[name] = _merged(merged.get(name), value) if isinstance(value, dict) else value
    return {name: value for name, value in merged.items() if value is not None}
