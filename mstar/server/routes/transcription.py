"""OpenAI's routes from speech to text."""

from fastapi import APIRouter, Request, Response
from msgspec.json import encode

from mstar.api.openai.completion import require_task
from mstar.api.openai.transcription import Transcription
from mstar.errors import BadRequest
from mstar.protocol import Media
from mstar.server.bodies import read_form
from mstar.server.responses import Whole, server_sent

router = APIRouter(prefix="/v1/audio")


@router.post("/transcriptions")
async def transcriptions(http: Request) -> Response:
    return await _answer(http, "transcription")


@router.post("/translations")
async def translations(http: Request) -> Response:
    return await _answer(http, "translation")


async def _answer(http: Request, kind: str) -> Response:
    engine = http.app.state.engine
    require_task(engine, kind)
    fields, files = await read_form(http, "file")
    if len(files) != 1:
        raise BadRequest("upload one recording as 'file'")
    [(name, data)] = files
    task = Transcription(engine, Media("audio", data, name), fields, kind)
    if task.stream:
        return server_sent(task.events())

    async def whole() -> Response:
        result = await task.whole()
        headers = {
            "x-finish-reason": task.finish_reason,
            "access-control-expose-headers": "x-finish-reason",
        }
        if isinstance(result, str):
            return Response(result, headers=headers, media_type="text/plain")
        return Response(encode(result), headers=headers, media_type="application/json")

    return Whole(whole)
