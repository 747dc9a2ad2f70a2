"""POST /generate, which every model answers."""

import contextlib
from collections.abc import AsyncGenerator
from typing import Any

from fastapi import APIRouter, Request, Response
from msgspec.json import encode

from mstar.api.encoded import as_base64, in_slices
from mstar.api.generate import GenerateFields, describe_chunk
from mstar.config.strict import convert
from mstar.engine import Engine
from mstar.errors import BadRequest, RequestError
from mstar.protocol import GenerateRequest
from mstar.server.bodies import read_form
from mstar.server.responses import Streamed, Whole
from mstar.telemetry.scope import current_request_id

router = APIRouter()


class GenerateForm(GenerateFields):
    # Only so that a misspelt name gets this suggestion.
    files: None = None


@router.post("/generate")
async def generate(http: Request) -> Response:
    """A multipart form in; NDJSON chunks, or one JSON object, out."""
    engine: Engine = http.app.state.engine
    fields, files = await read_form(http, "files")
    given = {name: value for name, value in fields.items() if value}
    form = convert(given, GenerateForm, BadRequest, from_text=True)
    request = form.request(engine, http.app.state.name, files)
    if form.streaming:
        return Streamed(_lines(engine, request), "application/x-ndjson", b"%b\n", _error_line)

    async def whole() -> dict[str, Any]:
        outputs: dict[str, list[dict[str, Any]]] = {}
        async for line in _lines(engine, request):
            if "logprobs" in line["metadata"] or "prompt_logprobs" in line["metadata"]:
                line["metadata"] = in_slices(encode(line["metadata"]))
            outputs.setdefault(line.pop("modality"), []).append(line)
        answerer = {"model": request.adapter or http.app.state.name} if form.model else {}
        return {"request_id": current_request_id(), **answerer, "outputs": outputs}

    return Whole(whole)


async def _lines(engine: Engine, request: GenerateRequest) -> AsyncGenerator[dict[str, Any]]:
    async with contextlib.aclosing(engine.generate(request)) as chunks:
        async for chunk in chunks:
            yield describe_chunk(chunk) | {"data": as_base64(chunk.data)}


def _error_line(error: RequestError) -> dict[str, Any]:
    return {"modality": "error", "data": str(error).encode(), "metadata": {"status": error.status}}
