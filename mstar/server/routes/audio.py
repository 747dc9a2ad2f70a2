"""OpenAI's routes from text to speech and back, and the list of voices."""

from fastapi import APIRouter, Request, Response
from msgspec.json import encode

from mstar.api.fields import Json, form_fields
from mstar.api.openai.completion import require_task
from mstar.api.openai.speech import Speech, list_voices
from mstar.api.openai.transcription import Transcription, TranscriptionForm
from mstar.errors import BadRequest
from mstar.protocol import Media
from mstar.server.bodies import read_form, read_json
from mstar.server.responses import StreamedFile, Whole, server_sent

router = APIRouter(prefix="/v1/audio")


@router.get("/voices")
async def voices(http: Request) -> Json:
    return list_voices(http.app.state.engine)


@router.post("/speech")
async def speech(http: Request) -> Response:
    task = Speech(http.app.state.engine, http.app.state.name, await read_json(http))
    if task.stream_format == "sse":
        return server_sent(task.events())
    return StreamedFile(task.audio(), task.media_type) if task.stream else _whole(task)


@router.post("/transcriptions")
async def transcriptions(http: Request) -> Response:
    return await _transcribe(http, "transcription")


@router.post("/translations")
async def translations(http: Request) -> Response:
    return await _transcribe(http, "translation")


async def _transcribe(http: Request, kind: str) -> Response:
    engine = http.app.state.engine
    require_task(engine, kind)
    form, files = await read_form(http, "file")
    if len(files) != 1:
        raise BadRequest("upload one recording as 'file'")
    [(name, data)], fields = files, form_fields(form, engine.model.options_type, TranscriptionForm)
    task = Transcription(engine, http.app.state.name, Media("audio", data, name), fields, kind)
    return server_sent(task.events()) if task.stream else _whole(task)


def _whole(task: Speech | Transcription) -> Response:
    """Neither body has a place for the finish reason."""

    async def respond() -> Response:
        result = await task.whole()
        headers = {
            "x-finish-reason": task.finish_reason,
            "access-control-expose-headers": "x-finish-reason",
        }
        body = encode(result) if isinstance(result, dict) else result
        return Response(body, headers=headers, media_type=task.media_type)

    return Whole(respond)
