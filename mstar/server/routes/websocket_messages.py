"""What a client may send on /generate/ws."""

from typing import Annotated, Any

from msgspec import Meta, Struct, field

from mstar.api.fields import Json, nested_fields
from mstar.api.generate import GenerateFields
from mstar.config.strict import convert
from mstar.errors import BadRequest
from mstar.graph import Model
from mstar.media.detect import detect_modality
from mstar.media.sound.live import pcm_file
from mstar.protocol import Media


class _File(Struct):
    data: bytes
    name: str | None = None


class _AppendedFile(_File):
    stream: str | None = None


class Opening(GenerateFields):
    files: Annotated[list[_File], Meta(max_length=64)] = field(default_factory=list)
    end_input: bool | list[str] = False

    @property
    def uploads(self) -> list[tuple[str, bytes]]:
        return [(file.name or "", file.data) for file in self.files]


class _Input(Struct):
    text: str | None = None
    files: Annotated[list[_AppendedFile], Meta(max_length=64)] | None = None
    model_kwargs: str | dict[str, Any] | None = None
    end_input: bool | list[str] | None = None


class _Pcm(Struct):
    sample_rate: Annotated[int, Meta(ge=1_000, le=768_000)] | None = None


class Append(Struct):
    """More input for an open call, or its end."""

    request_id: str
    append: _Input | Annotated[list[_AppendedFile], Meta(max_length=64)] = field(
        default_factory=list
    )
    end_input: bool | list[str] = False

    @property
    def ends(self) -> list[str] | bool:
        """The streams to end, or whether to end all."""
        return self.end_input or getattr(self.append, "end_input", None) or False

    def parts(self, model: Model, options: Json) -> list[tuple[str | Media, str | None]]:
        """Each with the stream that it names. `options` are those that opened the call."""
        given = self.append if isinstance(self.append, _Input) else _Input(files=self.append)
        changes = {
            name: value
            for name, value in nested_fields(given.model_kwargs or {}, "model_kwargs").items()
            if name == "sample_rate" or options.get(name) != value
        }
        if fixed := sorted(changes.keys() & set(model.options_type.__struct_fields__)):
            raise BadRequest(f"only the opening message can set {fixed[0]!r}")
        rate = convert(changes, _Pcm, BadRequest, "append.model_kwargs").sample_rate
        # A microphone's last buffer is often empty.
        sent = [file for file in given.files or () if file.data or rate is None]
        files = [(_media(file, rate, model), file.stream) for file in sent]
        return [*files, (given.text, None)] if given.text else [*files]


def is_append(fields: Json) -> bool:
    return "append" in fields or fields.keys() == {"request_id", "end_input"}


def opens_call(fields: Json, model: Model) -> bool:
    """Whether the request's input stays open. Nothing could be added to one that has no id."""
    ends = fields.get("end_input")
    if ends is None:
        is_whole = bool(fields.get("files")) and not fields.get("request_id")
        return bool(model.client_streams) and not is_whole
    return ends is not True


def _media(file: _File, pcm_rate: int | None, model: Model) -> Media:
    name = file.name or ""
    if pcm_rate is None:
        return Media(detect_modality(name, file.data, model.input_modalities), file.data, name)
    if file.data[:4] + file.data[8:12] == b"RIFFWAVE":
        raise BadRequest("sample_rate is for bare 16-bit samples; leave it out for a WAV file")
    if len(file.data) % 2:
        raise BadRequest("the audio must be whole 16-bit samples")
    return Media("audio", pcm_file(file.data, pcm_rate), name)
