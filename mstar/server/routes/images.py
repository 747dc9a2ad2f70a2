"""OpenAI's routes that make and edit pictures."""

import asyncio

from fastapi import APIRouter, Request, Response

from mstar.api.openai.images import Images, require_images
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
    else:
        fields, files = await read_form(http, "image")
        sources = [Media("image", data, name) for name, data in files]
        task = Images.edit_by_form(engine, fields, sources)
    return Whole(task.whole)
