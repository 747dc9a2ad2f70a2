"""Pictures from a prompt, and edits of pictures."""

import base64
import contextlib
import os
import re
import secrets
import time
from collections.abc import Sequence
from typing import Annotated, Literal

from msgspec import Meta, Struct, structs

from mstar.config.strict import convert
from mstar.engine import Engine
from mstar.errors import BadRequest, RequestError
from mstar.protocol import GenerateRequest, Media, Message
from mstar.tasks.choices import generate_choices
from mstar.tasks.completion import Json


class _Body(Struct, kw_only=True):
    prompt: Annotated[str, Meta(min_length=1)]
    model: str = ""
    user: str = ""
    n: Annotated[int, Meta(ge=1)] = 1
    size: str = "auto"
    response_format: Literal["b64_json"] = "b64_json"
    output_format: Literal["png"] = "png"
    quality: Literal["auto", "standard"] = "auto"
    background: Literal["auto", "opaque"] = "auto"
    moderation: Literal["auto"] = "auto"
    stream: bool = False


class Images:
    """Fields that are not the route's are model options. `size` sets `width` and `height`."""

    def __init__(self, engine: Engine, data: Json, sources: Sequence[Media] = ()) -> None:
        if "image" not in engine.model.output_modalities:
            raise RequestError(f"model {engine.config.model!r} does not make images", 404)
        options = {name: value for name, value in data.items() if value is not None}
        own = {name: options.pop(name) for name in _Body.__struct_fields__ if name in options}
        body = convert(own, _Body, BadRequest)
        if body.stream:
            raise BadRequest("images cannot be streamed")
        if body.n > (most := int(os.environ.get("MSTAR_MAX_IMAGES_PER_REQUEST") or 10)):
            raise BadRequest(f"n may be {most} at most")
        options |= _size(engine, body.size)
        self._engine = engine
        self._count = body.n
        self._request = GenerateRequest(
            messages=[Message("user", [*sources, body.prompt])],
            output_modalities=["image"],
            options=options,
            request_id=f"image-{secrets.token_hex(16)}",
        )

    async def whole(self) -> Json:
        # Separate requests, since the choices of one would wait for its first picture.
        requests = [_with_own_seed(self._request, index) for index in range(self._count)]
        async with contextlib.aclosing(generate_choices(self._engine, requests, 1)) as chunks:
            files = [(i, c.data) async for i, c in chunks if c.modality == "image" and c.data]
        files.sort(key=lambda numbered: numbered[0])
        data = [{"b64_json": base64.b64encode(file).decode()} for _, file in files]
        return {"created": int(time.time()), "data": data, "output_format": "png"}


def _size(engine: Engine, size: str) -> dict[str, int]:
    if size == "auto":
        return {}
    if not (sides := re.fullmatch(r"([0-9]{1,5})x([0-9]{1,5})", size)):
        raise BadRequest("size must be 'auto' or WIDTHxHEIGHT")
    if not {"width", "height"} <= set(engine.model.options_type.__struct_fields__):
        raise BadRequest("this model chooses the size itself, so size must be 'auto'")
    return {"width": int(sides[1]), "height": int(sides[2])}


def _with_own_seed(request: GenerateRequest, index: int) -> GenerateRequest:
    """Counting up lets a client make any one of the pictures again."""
    if type(seed := request.options.get("seed")) is not int:
        return request
    return structs.replace(request, options=request.options | {"seed": seed + index})
