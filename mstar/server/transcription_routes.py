"""OpenAI's routes from speech to text."""

from fastapi import APIRouter, Request, Response

from mstar.errors import BadRequest
from mstar.protocol import Media
from mstar.server.bodies import read_form
from mstar.server.responses import Whole, server_sent
from mstar.tasks.completion import require_task
from mstar.tasks.transcription import Transcription

router = APIRouter(prefix="/v1/audio")


@router.post("/transcriptions")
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
