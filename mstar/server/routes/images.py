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
    return Whole(Images(http.app.state.engine, await read_json(http)).whole)


@router.post("/edits")
async def edits(http: Request) -> Response:
    engine = http.app.state.engine
    require_images(engine)
    if http.headers.get("content-type", "").lower().startswith("application/json"):
        # Its files take too long to decode on the event loop.
        task = await asyncio.to_thread(Images.edit_by_urls, engine, await read_json(http))
        return Whole(task.whole)
    form, files = await read_form(http, "image")
    if not files:
        raise BadRequest("upload the pictures to edit as 'image'")
    fields = form_fields(form, engine.model.options_type, ImagesBody)
    return Whole(Images(engine, fields, [Media("image", data, name) for name, data in files]).whole)
