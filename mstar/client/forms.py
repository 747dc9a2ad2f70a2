"""The HTTP side of the SDK, which the sync and async clients share."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import httpx

from mstar.errors import RequestError

File = str | os.PathLike[str] | bytes | tuple[str, bytes]
Files = File | list[File] | None


def connection(base_url: str, api_key: str | None, timeout: float) -> dict[str, Any]:
    key = os.environ.get("MSTAR_API_KEY") if api_key is None else api_key
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    return {"base_url": base_url, "headers": headers, "timeout": timeout}


def form(
    *,
    text: str | None = None,
    images: Files = None,
    audio: Files = None,
    video: Files = None,
    output_modalities: str | Sequence[str] | None = None,
    input_modalities: str | Sequence[str] | None = None,
    request_id: str | None = None,
    **model_kwargs: Any,
) -> list[tuple[str, tuple[str | None, str | bytes]]]:
    """The parts of a /generate form. Those with no file name are plain fields."""
    options = {name: value for name, value in model_kwargs.items() if value is not None}
    fields = {
        "text": text,
        "output_modalities": _joined(output_modalities),
        "input_modalities": _joined(input_modalities),
        "request_id": request_id,
        "model_kwargs": json.dumps(options, default=lambda array: array.tolist()),
    }
    uploads = [
        _named(file, kind)
        for kind, given in (("image", images), ("audio", audio), ("video", video))
        for file in (given if isinstance(given, list) else [given])
        if file is not None
    ]
    return [
        *((name, (None, value)) for name, value in fields.items() if value is not None),
        *(("files", upload) for upload in uploads),
    ]


def refusal(response: httpx.Response) -> RequestError:
    try:
        reason = response.json()["detail"]
    except (ValueError, LookupError, TypeError):
        reason = response.text
    return RequestError(str(reason), response.status_code)


def _joined(value: str | Sequence[str] | None) -> str | None:
    return value if value is None or isinstance(value, str) else ",".join(value)


def _named(file: File, kind: str) -> tuple[str, bytes]:
    if isinstance(file, tuple):
        return file
    return (kind, file) if isinstance(file, bytes) else (Path(file).name, Path(file).read_bytes())
