"""Pictures from a prompt, and edits of pictures."""

import asyncio
import base64
import contextlib
import io
import os
import re
import time
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from msgspec import Meta, Struct, structs
from PIL import Image

from mstar.api.fields import Json, given_fields
from mstar.api.models import choose_adapter
from mstar.api.openai.choices import generate_choices
from mstar.api.openai.messages import media_from_url
from mstar.api.options import parse_request, set_option
from mstar.config.strict import convert
from mstar.engine import Engine
from mstar.errors import BadRequest, RequestError, StartupError
from mstar.protocol import GenerateRequest, Media, Message


class ImagesBody(Struct, kw_only=True):
    prompt: Annotated[str, Meta(min_length=1)]
    model: str = ""
    n: Annotated[int, Meta(ge=1)] = 1
    size: str = "auto"
    response_format: Literal["b64_json"] = "b64_json"
    output_format: Literal["png", "jpeg", "webp"] = "png"
    output_compression: Annotated[int, Meta(ge=0, le=100)] = 100
    quality: Literal["auto", "standard"] = "auto"
    background: Literal["auto", "opaque"] = "auto"
    moderation: Literal["auto", "low"] = "auto"
    stream: bool = False
    partial_images: Literal[0] = 0


class _Source(Struct):
    image_url: str = ""
    file_id: str | None = None

    def __post_init__(self) -> None:
        if self.file_id or not self.image_url:
            raise ValueError(
                "this server keeps no files for a file_id; send each picture as an image_url"
            )


class ImageSources(Struct):
    images: Annotated[list[_Source], Meta(min_length=1, max_length=64)]


class Images:
    """Fields that are not the route's are model options. `size` sets `width` and `height`."""

    def __init__(self, engine: Engine, name: str, data: Any, sources: Sequence[Media] = ()) -> None:
        require_images(engine)
        body, options = parse_request(engine.model, data, ImagesBody)
        if body.stream:
            raise BadRequest("images cannot be streamed")
        if body.n > (most := max_images()):
            raise BadRequest(f"n may be {most} at most")
        if body.output_format == "png" and body.output_compression != 100:
            raise BadRequest("output_compression is for the output_format 'jpeg' or 'webp'")
        for side, pixels in _size(engine, body.size).items():
            set_option(options, side, pixels, "size")
        self._engine = engine
        self._body = body
        self._request = GenerateRequest(
            messages=[Message("user", [*sources, body.prompt])],
            output_modalities=["image"],
            options=options,
            adapter=choose_adapter(engine, name, body.model),
        )

    @classmethod
    def edit_by_urls(cls, engine: Engine, name: str, data: Any) -> Self:
        fields = given_fields(data)
        named = convert({"images": fields.pop("images", [])}, ImageSources, BadRequest).images
        sources = [media_from_url("image", entry.image_url) for entry in named]
        return cls(engine, name, fields, sources)

    async def whole(self) -> Json:
        # Separate requests, since the choices of one would wait for its first picture.
        requests = [_with_own_seed(self._request, index) for index in range(self._body.n)]
        async with contextlib.aclosing(generate_choices(self._engine, requests, 1)) as chunks:
            files = [(i, c.data) async for i, c in chunks if c.modality == "image" and c.data]
        files.sort(key=lambda numbered: numbered[0])
        data = [{"b64_json": await asyncio.to_thread(self._encode, png)} for _, png in files]
        kind = self._body.output_format
        return {"created": int(time.time()), "data": data, "output_format": kind}

    def _encode(self, file: bytes) -> str:
        if (kind := self._body.output_format) != "png":
            picture, converted = Image.open(io.BytesIO(file)), io.BytesIO()
            picture.save(converted, kind, quality=self._body.output_compression)
            file = converted.getvalue()
        return base64.b64encode(file).decode()


def max_images() -> int:
    """`mstar serve` also calls it, so that a bad value stops the start."""
    text = os.environ.get("MSTAR_MAX_IMAGES_PER_REQUEST") or "10"
    if not re.fullmatch(r"0*[1-9][0-9]{0,8}", text.strip()):
        raise StartupError(f"MSTAR_MAX_IMAGES_PER_REQUEST must be a positive integer, not {text!r}")
    return int(text)


def require_images(engine: Engine) -> None:
    if "image" not in engine.model.output_modalities:
        raise RequestError(f"model {engine.config.model!r} does not make images", 404)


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
