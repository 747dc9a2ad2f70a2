"""The OpenAI-compatible routes."""

from typing import Any

from fastapi import APIRouter, Request, Response

from mstar.errors import BadRequest
from mstar.protocol import Media
from mstar.server.bodies import read_form, read_json
from mstar.server.responses import Whole, server_sent
from mstar.tasks.chat import ChatCompletion
from mstar.tasks.completion import Completion, require_task
from mstar.tasks.text import TextCompletion
from mstar.tasks.transcription import Transcription

router = APIRouter(prefix="/v1")


@router.get("/models")
async def models(http: Request) -> dict[str, Any]:
    state = http.app.state
    model = {"id": state.name, "object": "model", "created": state.created, "owned_by": "mstar"}
    return {"object": "list", "data": [model]}


@router.post("/chat/completions")
async def chat_completions(http: Request) -> Response:
    state = http.app.state
    return _respond(ChatCompletion(state.engine, state.name, await read_json(http)))


@router.post("/completions")
async def completions(http: Request) -> Response:
    state = http.app.state
    return _respond(TextCompletion(state.engine, state.name, await read_json(http)))


@router.post("/audio/transcriptions")
async def transcriptions(http: Request) -> Response:
    engine = http.app.state.engine
    require_task(engine, "transcription")
    fields, files = await read_form(http, "file")
    if len(files) != 1:
        raise BadRequest("upload one recording as 'file'")
    [(name, data)] = files
    task = Transcription(engine, Media("audio", data, name), fields)
    if task.stream:
        return server_sent(task.events())

    async def plain_text() -> str:
        return f"{(await task.whole())['text']}\n"

    return Whole(plain_text if task.response_format == "text" else task.whole)


def _respond(task: Completion) -> Response:
    return server_sent(task.events()) if task.stream else Whole(task.whole)
