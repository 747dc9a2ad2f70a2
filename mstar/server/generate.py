"""POST /generate, which every model answers."""

import contextlib
import secrets
from collections.abc import AsyncGenerator
from typing import Any

from fastapi import APIRouter, Request, Response
from msgspec import Struct

from mstar.config.strict import convert
from mstar.engine import Engine
from mstar.errors import BadRequest, RequestError
from mstar.media.detect import detect_modality
from mstar.protocol import Chunk, GenerateRequest, Media, Message
from mstar.server.bodies import parse_json, read_form
from mstar.server.responses import Streamed, Whole

router = APIRouter()


class _Form(Struct):
    text: str = ""
    files: None = None
    input_modalities: str = ""
    output_modalities: str = "text"
    streaming: bool = True
    model_kwargs: str = "{}"
    request_id: str = ""


@router.post("/generate")
async def generate(http: Request) -> Response:
    """A multipart form in; NDJSON chunks, or one JSON object, out."""
    engine: Engine = http.app.state.engine
    fields, files = await read_form(http, "files")
    given = {name: value for name, value in fields.items() if value}
    form = convert(given, _Form, BadRequest, from_text=True)
    options = parse_json(form.model_kwargs, "model_kwargs")
    if not isinstance(options, dict):
        raise BadRequest("model_kwargs must be a JSON object")
    request = GenerateRequest(
        messages=[Message("user", _parts(form, files, engine.model.input_modalities))],
        output_modalities=_comma_list(form.output_modalities),
        options={name: value for name, value in options.items() if value is not None},
        request_id=form.request_id or secrets.token_hex(16),
    )
    if form.streaming:
        return Streamed(_lines(engine, request), "application/x-ndjson", b"%b\n", _error_line)

    async def whole() -> dict[str, Any]:
        outputs: dict[str, list[dict[str, Any]]] = {}
        async for line in _lines(engine, request):
            outputs.setdefault(line.pop("modality"), []).append(line)
        return {"request_id": request.request_id, "outputs": outputs}

    return Whole(whole)


def _comma_list(text: str) -> list[str]:
    return [entry.strip() for entry in text.split(",") if entry.strip()]


def _parts(
    form: _Form, files: list[tuple[str, bytes]], accepted: tuple[str, ...]
) -> list[str | Media]:
    order = _comma_list(form.input_modalities)
    if not order:
        order = [detect_modality(*file, accepted) for file in files] + ["text"] * bool(form.text)
    elif order.count("text") != bool(form.text) or len(order) != len(files) + bool(form.text):
        raise BadRequest("input_modalities needs one entry per file, and 'text' if there is text")
    uploads = iter(files)

    def next_upload(modality: str) -> Media:
        name, data = next(uploads)
        return Media(modality, data, name)

    return [form.text if modality == "text" else next_upload(modality) for modality in order]


async def _lines(engine: Engine, request: GenerateRequest) -> AsyncGenerator[dict[str, Any]]:
    async with contextlib.aclosing(engine.generate(request)) as chunks:
        async for chunk in chunks:
            yield {"modality": chunk.modality, "data": chunk.data, "metadata": _metadata(chunk)}


def _metadata(chunk: Chunk) -> dict[str, Any]:
    metadata = chunk.metadata
    if chunk.logprobs:
        metadata["logprobs"] = [
            {"token_id": token, "logprob": entry.chosen, "top": entry.top}
            for token, entry in zip(chunk.token_ids, chunk.logprobs, strict=True)
        ]
    if chunk.usage:
        metadata |= {"finish_reason": chunk.finish_reason, "usage": chunk.usage.as_dict()}
    return metadata


def _error_line(error: RequestError) -> dict[str, Any]:
    return {"modality": "error", "data": str(error).encode(), "metadata": {"status": error.status}}
