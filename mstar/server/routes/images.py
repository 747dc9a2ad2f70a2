"""OpenAI's routes that make and edit pictures."""

import asyncio

from fastapi import APIRouter, Request, Response

from mstar.api.fields import form_fields
from mstar.api.openai.images import Images, ImagesBody, require_images
from mstar.errors import BadRequest
from mstar.protocol import Media
from mstar.server.bodies import read_form, read_json
from mstar.server.responses import Whole

router = APIRouter(prefix="/v1/images")


@router.post("/generations")
async def generations(http: Request) -> Response:
    return Whole(Images(http.app.state.engine, http.app.state.name, await read_json(http)).whole)


@router.post("/edits")
async def edits(http: Request) -> Response:
    engine, name = http.app.state.engine, http.app.state.name
    require_images(engine)
    if http.headers.get("content-type", "").lower().startswith("application/json"):
        # Its files take too long to decode on the event loop.
        task = await asyncio.to_thread(Images.edit_by_urls, engine, name, await read_json(http))
        return Whole(task.whole)
    form, files = await read_form(http, "image")
    if not files:
        raise BadRequest("upload the pictures to edit as 'image'")
    fields = form_fields(form, engine.model.options_type, ImagesBody)
    sources = [Media("image", data, file_name) for file_name, data in files]
    return Whole(Images(engine, name, fields, sources).whole)
