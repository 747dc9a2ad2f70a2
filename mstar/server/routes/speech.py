"""OpenAI's route from text to speech, and the list of voices."""

from typing import Any

from fastapi import APIRouter, Request, Response

from mstar.api.openai.speech import Speech, list_voices
from mstar.server.bodies import read_json
from mstar.server.responses import StreamedFile, Whole, server_sent

router = APIRouter(prefix="/v1/audio")


@router.get("/voices")
async def voices(http: Request) -> dict[str, Any]:
    return list_voices(http.app.state.engine)


@router.post("/speech")
async def speech(http: Request) -> Response:
    task = Speech(http.app.state.engine, await read_json(http))
    if task.stream_format == "sse":
        return server_sent(task.events())
    if task.stream:
        return StreamedFile(task.audio(), task.media_type)

    async def whole() -> Response:
        audio = await task.whole()
        headers = {
            "x-finish-reason": task.finish_reason,
            "access-control-expose-headers": "x-finish-reason",
        }
        return Response(audio, headers=headers, media_type=task.media_type)

    return Whole(whole)
