"""Speech to text, in the shapes of OpenAI's transcription and translation routes."""

import contextlib
import math
import zlib
from collections.abc import AsyncGenerator, Mapping

from msgspec import Struct

from mstar.api.generate import comma_list
from mstar.api.openai.completion import Json, require_task
from mstar.api.openai.fields import field_types, form_value
from mstar.api.openai.subtitles import srt, vtt
from mstar.config.strict import convert, describe_unknown
from mstar.engine import Engine
from mstar.errors import BadRequest
from mstar.graph.transcription import language_name
from mstar.protocol import Chunk, GenerateRequest, Media, Message, Usage

_SUBTITLES = {"srt": srt, "vtt": vtt}
CHOICES = {
    "response_format": ("json", "text", "verbose_json", *_SUBTITLES),
    "chunking_strategy": ("auto",),
    "include[]": ("logprobs",),
    "timestamp_granularities[]": ("segment", "word"),
}
# Model options that the routes set, each with the field to use in its place.
SET_BY_FIELD = {"timestamps": "timestamp_granularities[]", "logprobs": "include[]"}


class TranscriptionForm(Struct):
    model: str = ""
    prompt: str = ""
    request_id: str | None = None
    stream: bool = False
    response_format: str = "json"
    # Lists, joined by commas.
    timestamp_granularities: str = ""
    include: str = ""
    chunking_strategy: str = "auto"


class Transcription:
    """One request, checked and ready. Await `whole` or iterate over `events`.

    `form` holds the upload's text fields. Those that are not the route's are model options.
    `kind` is "transcription" or "translation".
    """

    def __init__(
        self, engine: Engine, recording: Media, form: Mapping[str, str], kind: str = "transcription"
    ) -> None:
        require_task(engine, kind)
        fields, options = _split_form(engine, form)
        self.stream, self.response_format = fields.stream, fields.response_format
        self.finish_reason = ""
        self._engine = engine
        _check_choice("response_format", fields.response_format, CHOICES["response_format"])
        _check_choice("chunking_strategy", fields.chunking_strategy, CHOICES["chunking_strategy"])
        if timestamps := _timestamps(fields):
            options["timestamps"] = timestamps
        self._gives_logprobs = bool(includes := comma_list(fields.include))
        for name in includes:
            _check_choice("include[] value", name, CHOICES["include[]"])
            if fields.response_format != "json":
                raise BadRequest("include[]=logprobs needs the response_format 'json'")
            options["logprobs"] = 0
        if kind == "translation" and options.setdefault("task", "translate") != "translate":
            raise BadRequest("the task of this route is 'translate'")
        self._request = GenerateRequest(
            messages=[Message("user", [recording, fields.prompt])],
            output_modalities=["text"],
            options=options,
            request_id=fields.request_id,
        )

    async def whole(self) -> Json | str:
        async with contextlib.aclosing(self._engine.generate(self._request)) as chunks:
            reply = Chunk.join_text([chunk async for chunk in chunks])
        self.finish_reason, text = reply.finish_reason or "", reply.text.lstrip()
        if self.response_format == "text":
            return f"{text}\n"
        if write := _SUBTITLES.get(self.response_format):
            return write(reply.metadata["segments"])
        if self.response_format == "verbose_json":
            return self._verbose(text, reply.metadata)
        return {"text": text, **self._logprobs(reply), "usage": _tokens(reply.usage or Usage())}

    async def events(self) -> AsyncGenerator[Json]:
        seen, begun = [], False
        async with contextlib.aclosing(self._engine.generate(self._request)) as chunks:
            async for chunk in chunks:
                seen.append(chunk)
                if delta := chunk.text if begun else chunk.text.lstrip():
                    begun = True
                    yield {"type": "transcript.text.delta", "delta": delta, **self._logprobs(chunk)}
                if chunk.usage:
                    reply = Chunk.join_text(seen)
                    yield {
                        "type": "transcript.text.done",
                        "text": reply.text.lstrip(),
                        **self._logprobs(reply),
                        "usage": _tokens(chunk.usage),
                        "finish_reason": chunk.finish_reason,
                    }

    def _verbose(self, text: str, found: Json) -> Json:
        task = found.get("task") or self._request.options.get("task", "transcribe")
        body = {
            "task": task,
            # That of the text, which is unknown when there is none.
            "language": language_name("en" if task == "translate" else found.get("language", "")),
            "duration": found["duration"],
            "text": text,
            "usage": {"type": "duration", "seconds": math.ceil(found["duration"])},
        }
        if "segments" in found:
            body["segments"] = [_segment(*numbered) for numbered in enumerate(found["segments"])]
        if "words" in found:
            body["words"] = found["words"]
        return body

    def _logprobs(self, chunk: Chunk) -> Json:
        if not self._gives_logprobs:
            return {}
        texts = (self._engine.model.tokenizer.decode([token]) for token in chunk.token_ids)
        # Timestamps decode to nothing.
        entries = [
            {"token": text, "bytes": list(text.encode()), "logprob": entry.chosen}
            for text, entry in zip(texts, chunk.logprobs, strict=True)
            if text
        ]
        return {"logprobs": entries}


def _split_form(engine: Engine, form: Mapping[str, str]) -> tuple[TranscriptionForm, Json]:
    own, options = {}, {}
    option_types = field_types(engine.model.options_type)
    for given, value in form.items():
        name = given.removesuffix("[]")
        if name in own or name in options:
            raise BadRequest(f"field {name!r} is given twice")
        if not value:
            continue
        if name in SET_BY_FIELD:
            raise BadRequest(f"use {SET_BY_FIELD[name]} in place of {name!r}")
        if name in TranscriptionForm.__struct_fields__:
            own[name] = value
        elif given in option_types:
            options[name] = form_value(value, option_types[name])
        else:
            known = {*TranscriptionForm.__struct_fields__, *option_types} - {*SET_BY_FIELD, name}
            raise BadRequest(describe_unknown("field", given, known))
    return convert(own, TranscriptionForm, BadRequest, from_text=True), options


def _check_choice(what: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise BadRequest(f"unknown {what} {value[:40]!r}; the choices are: {', '.join(choices)}")


def _timestamps(fields: TranscriptionForm) -> list[str]:
    asked, shape = comma_list(fields.timestamp_granularities), fields.response_format
    for kind in asked:
        _check_choice("timestamp granularity", kind, CHOICES["timestamp_granularities[]"])
        if shape != "verbose_json" and not (kind == "segment" and shape in _SUBTITLES):
            raise BadRequest(f"{kind} timestamps need the response_format 'verbose_json'")
    if shape in ("json", "text"):
        return []
    if fields.stream:
        raise BadRequest(f"a stream has text only, so it cannot be {shape!r}")
    return asked or ["segment"]


def _tokens(usage: Usage) -> Json:
    return {
        "type": "tokens",
        "input_tokens": usage.prompt_tokens,
        "output_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }


def _segment(number: int, found: Json) -> Json:
    fields, text = dict(found), found["text"].encode()
    return {
        "id": number,
        # In the spectrogram's frames of 10 ms.
        "seek": round(fields.pop("window_start") * 100),
        **fields,
        "compression_ratio": len(text) / len(zlib.compress(text)),
    }
