"""Reads request bodies, turning every malformed one into a 400."""

from tempfile import SpooledTemporaryFile
from typing import Any, BinaryIO, cast
from urllib.parse import quote_from_bytes

from python_multipart.multipart import parse_options_header
from starlette.datastructures import FormData, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request

from mstar.api.fields import parse_json
from mstar.errors import BadRequest, RequestError

# The size of the whole body is limited before this, so a field needs no limit of its own.
_ANY_SIZE = 1 << 62
# Such a form holds no files, and unescaping it holds up the event loop.
_URL_ENCODED_BYTES = 2 << 20


async def read_body(request: Request) -> bytes:
    """`request.body` would keep it until the reply has ended."""
    return b"".join([part async for part in request.stream()])


async def read_json(request: Request) -> Any:
    return parse_json(await read_body(request), "the body")


async def read_form(
    request: Request, file_field: str
) -> tuple[dict[str, str], list[tuple[str, bytes]]]:
    """The text fields, and the name and content of each upload in `file_field`."""
    form = await _parse_form(request)
    fields: dict[str, str] = {}
    files = []
    try:
        for name, value in form.multi_items():
            if isinstance(value, UploadFile) != (name.removesuffix("[]") == file_field):
                raise BadRequest(f"uploads go in {file_field!r}, and only they; check {name!r:.80}")
            if isinstance(value, UploadFile):
                files.append((value.filename or "", await value.read()))
            elif name in fields and name.endswith("[]"):
                fields[name] += f",{value}"
            elif name in fields:
                raise BadRequest(f"field {name!r} is given twice")
            else:
                fields[name] = value
    finally:
        await form.close()
    return fields, files


async def _parse_form(request: Request) -> FormData:
    kind, _ = parse_options_header(request.headers.get("content-type", ""))
    try:
        if kind.lower() == b"multipart/form-data":
            return await _Multipart(request).parse()
        if kind.lower() != b"application/x-www-form-urlencoded":
            raise BadRequest("send the request as multipart/form-data")
        if len(body := await request.body()) > _URL_ENCODED_BYTES:
            advice = "send a larger one as multipart/form-data"
            raise RequestError(f"a URL-encoded form may have 2 MiB; {advice}", 413)
        # Starlette reads these as Latin-1, but `curl -d` sends raw UTF-8.
        escaped = quote_from_bytes(body, safe=bytes(range(128))).encode()
        return await Request(request.scope, lambda: _whole_body(escaped)).form(
            max_part_size=_ANY_SIZE
        )
    except (ValueError, MultiPartException) as error:
        raise BadRequest(f"the form is malformed: {getattr(error, 'message', error)}") from None
    except OSError as error:
        raise RequestError(f"the upload cannot be stored: {error.strerror}", 503) from None


class _Multipart(MultiPartParser):
    """A very large file passes through the upload folder: a buffer that grows is copied often."""

    spool_max_size = 16 << 20

    def __init__(self, request: Request) -> None:
        super().__init__(request.headers, request.stream(), max_part_size=_ANY_SIZE)
        self._folder = request.app.state.uploads.folder
        self._uploads: list[BinaryIO] = []
        self._is_whole = False

    async def parse(self) -> FormData:
        try:
            form = await super().parse()
            if not self._is_whole:
                # The parser would drop an unfinished part without a word.
                raise BadRequest("the form is cut short: it has no closing boundary")
        except BaseException:
            for file in self._uploads:
                file.close()
            raise
        return form

    def on_headers_finished(self) -> None:
        super().on_headers_finished()
        if upload := self._current_part.file:
            upload.file.close()
            spooled = SpooledTemporaryFile(self.spool_max_size, dir=self._folder)  # noqa: SIM115
            upload.file = cast(BinaryIO, spooled)
            self._uploads.append(upload.file)

    def on_end(self) -> None:
        self._is_whole = True


async def _whole_body(body: bytes) -> dict[str, Any]:
    return {"type": "http.request", "body": body}
