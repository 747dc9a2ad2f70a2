"""Reads request bodies, turning every malformed one into a 400."""

from typing import Any
from urllib.parse import quote_from_bytes

import msgspec
from python_multipart.multipart import parse_options_header
from starlette.datastructures import UploadFile
from starlette.requests import Request

from mstar.errors import BadRequest

# The size of the whole body is limited before this, so a field needs no limit of its own.
_ANY_SIZE = 1 << 62


def parse_json(data: bytes | str, what: str) -> Any:
    try:
        return msgspec.json.decode(data)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise BadRequest(f"{what} is not valid JSON: {error}") from None


def parse_options(model_kwargs: str | dict[str, Any]) -> dict[str, Any]:
    options = (
        parse_json(model_kwargs, "model_kwargs") if isinstance(model_kwargs, str) else model_kwargs
    )
    if not isinstance(options, dict):
        raise BadRequest("model_kwargs must be a JSON object")
    return {name: value for name, value in options.items() if value is not None}


async def read_json(request: Request) -> Any:
    return parse_json(await request.body(), "the body")


async def read_form(
    request: Request, file_field: str
) -> tuple[dict[str, str], list[tuple[str, bytes]]]:
    """The text fields, and the name and content of each upload in `file_field`."""
    kind, parameters = parse_options_header(request.headers.get("content-type", ""))
    body = await request.body()
    if kind.lower() == b"application/x-www-form-urlencoded":
        # Starlette reads these as Latin-1, but `curl -d` sends raw UTF-8.
        escaped = quote_from_bytes(body, safe=bytes(range(128))).encode()
        request = Request(request.scope, lambda: _whole_body(escaped))
    elif kind.lower() != b"multipart/form-data":
        raise BadRequest("send the request as multipart/form-data")
    elif b"--%b--" % parameters.get(b"boundary", b"") not in body[-4096:]:
        # The parser would drop an unfinished part without a word.
        raise BadRequest("the form is cut short: it has no closing boundary")
    fields, files = {}, []
    try:
        async with request.form(max_part_size=_ANY_SIZE) as form:
            for name, value in form.multi_items():
                if isinstance(value, UploadFile) != (name == file_field):
                    raise BadRequest(f"uploads go in {file_field!r}, and only they; check {name!r}")
                if isinstance(value, UploadFile):
                    files.append((value.filename or "", await value.read()))
                elif name in fields:
                    raise BadRequest(f"field {name!r} is given twice")
                else:
                    fields[name] = value
    except ValueError as error:
        raise BadRequest(f"the form is malformed: {error}") from None
    return fields, files


async def _whole_body(body: bytes) -> dict[str, Any]:
    return {"type": "http.request", "body": body}
