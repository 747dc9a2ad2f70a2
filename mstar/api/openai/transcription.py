"""Speech to text, in the shapes of OpenAI's transcription and translation routes."""

import contextlib
import math
import zlib
from collections.abc import AsyncGenerator
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from mstar.api.fields import Json
from mstar.api.hints import ignore_hints, offer_hint
from mstar.api.models import choose_adapter
from mstar.api.openai.completion import require_task, token_counts
from mstar.api.openai.subtitles import srt, vtt
from mstar.api.options import parse_request
from mstar.engine import Engine
from mstar.errors import BadRequest
from mstar.graph.transcription import language_name
from mstar.protocol import Chunk, GenerateRequest, Media, Message, Usage

_SUBTITLES = {"srt": srt, "vtt": vtt}
# Model options that the routes set, each with the field to use in its place.
SET_BY_FIELD = {"timestamps": "timestamp_granularities[]", "logprobs": "include[]"}

Terms = Annotated[list[str], Meta(max_length=1024)]


class TranscriptionForm(Struct):
    model: str = ""
    prompt: str = ""
    request_id: str | None = None
    stream: bool = False
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt"] = "json"
    timestamp_granularities: list[Literal["segment", "word"]] = field(default_factory=list)
    include: list[Literal["logprobs"]] = field(default_factory=list)
    # Hints.
    keywords: Terms = field(default_factory=list)
    languages: Terms = field(default_factory=list)
    chunking_strategy: Literal["auto"] | dict[str, Any] = "auto"


class Transcription:
    """One request, checked and ready. Await `whole` or iterate over `events`.

    `data` holds the upload's other fields. Those that are not the route's are model options.
    `kind` is "transcription" or "translation".
    """

    def __init__(
        self, engine: Engine, name: str, recording: Media, data: Json, kind: str = "transcription"
    ) -> None:
        require_task(engine, kind)
        if option := min(SET_BY_FIELD.keys() & data.keys(), default=None):
            raise BadRequest(f"use {SET_BY_FIELD[option]} in place of {option!r}")
        fields, options = parse_request(engine.model, data, TranscriptionForm, from_text=True)
        self.stream, self.response_format = fields.stream, fields.response_format
        self.media_type = "application/json" if "json" in self.response_format else "text/plain"
        self.finish_reason = ""
        self._engine = engine
        if timestamps := _timestamps(fields):
            options["timestamps"] = timestamps
        self._gives_logprobs = bool(fields.include)
        if fields.include:
            if fields.response_format != "json":
                raise BadRequest("include[]=logprobs needs the response_format 'json'")
            options["logprobs"] = 0
        if kind == "translation" and options.setdefault("task", "translate") != "translate":
            raise BadRequest("the task of this route is 'translate'")
        prompt = _apply_hints(engine, fields, options)
        self._request = GenerateRequest(
            messages=[Message("user", [recording, prompt])],
            output_modalities=["text"],
            options=options,
            request_id=fields.request_id,
            adapter=choose_adapter(engine, name, fields.model),
        )

    async def whole(self) -> Json | str:
        reply = Chunk.join_text([chunk async for chunk in self._engine.generate(self._request)])
        self.finish_reason, text = reply.finish_reason or "", reply.text.lstrip()
        if self.response_format == "text":
            return f"{text}\n"
        if write := _SUBTITLES.get(self.response_format):
            return write(reply.metadata["segments"])
        if self.response_format == "verbose_json":
            return self._verbose(text, reply.metadata)
        return {"text": text, **self._logprobs(reply), "usage": _tokens(reply)}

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
                        "usage": _tokens(chunk),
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


def _apply_hints(engine: Engine, fields: TranscriptionForm, options: Json) -> str:
    """Returns the prompt. The keywords end it, since a long one loses its start."""
    if len(set(fields.languages)) == 1 and "language" not in options:
        offer_hint(engine, "languages", options, "language", fields.languages[0])
    else:
        ignore_hints(engine, {"languages": fields.languages not in ([], [options.get("language")])})
    ignore_hints(engine, {"chunking_strategy": fields.chunking_strategy != "auto"})
    return " ".join(filter(None, [fields.prompt, ", ".join(fields.keywords)]))


def _timestamps(fields: TranscriptionForm) -> list[str]:
    asked, shape = fields.timestamp_granularities, fields.response_format
    for kind in asked:
        if shape != "verbose_json" and not (kind == "segment" and shape in _SUBTITLES):
            raise BadRequest(f"{kind} timestamps need the response_format 'verbose_json'")
    if shape in ("json", "text"):
        return []
    if fields.stream:
        raise BadRequest(f"a stream has text only, so it cannot be {shape!r}")
    return [*asked] or ["segment"]


def _tokens(last: Chunk) -> Json:
    return {"type": "tokens", **token_counts(last.usage or Usage())}


def _segment(number: int, found: Json) -> Json:
    fields, text = dict(found), found["text"].encode()
    return {
        "id": number,
        # In the spectrogram's frames of 10 ms.
        "seek": round(fields.pop("window_start") * 100),
        **fields,
        "compression_ratio": len(text) / len(zlib.compress(text)),
    }
