"""Making requests, for the sync and async clients alike."""

import io
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import httpx
import numpy as np

from mstar.client.results import AudioBuffer

File = str | os.PathLike[str] | bytes | tuple[str, bytes] | AudioBuffer | np.ndarray
Files = File | list[File] | None
Timestamps = Literal["segment", "word"] | bool | None
# Those with no file name are plain fields.
Parts = list[tuple[str, tuple[str | None, str | bytes]]]

_PIXEL_SHAPES = {"image": ("height", "width", "3"), "video": ("frames", "height", "width", "3")}


def connection(base_url: str, api_key: str | None, timeout: float) -> dict[str, Any]:
    key = os.environ.get("MSTAR_API_KEY") if api_key is None else api_key
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    # httpx would hold back the 101st open request, and so starve a server that batches.
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=20)
    return {"base_url": base_url, "headers": headers, "timeout": timeout, "limits": limits}


def form(
    *,
    text: str | None = None,
    images: Files = None,
    audio: Files = None,
    video: Files = None,
    output_modalities: str | Sequence[str] | None = None,
    input_modalities: str | Sequence[str] | None = None,
    request_id: str | None = None,
    model: str | None = None,
    **model_kwargs: Any,
) -> Parts:
    """The form for /generate."""
    fields = {
        "text": text,
        "output_modalities": _joined(output_modalities),
        "input_modalities": _joined(input_modalities),
        "request_id": request_id,
        "model": model,
        "model_kwargs": _as_json(_given(model_kwargs)),
    }
    uploads = [
        _named(file, kind)
        for kind, given in (("image", images), ("audio", audio), ("video", video))
        for file in (given if isinstance(given, list) else [given])
        if file is not None
    ]
    return [
        *((name, (None, value)) for name, value in _given(fields).items()),
        *(("files", upload) for upload in uploads),
    ]


def drawing(prompt: str, request: dict[str, Any]) -> dict[str, Any]:
    if request.get("stream"):
        raise TypeError("this method gives one whole image; use stream() for events")
    return {"text": prompt, "output_modalities": "image"} | request


def observation(task: str, images: Files, state: Any, options: dict[str, Any]) -> dict[str, Any]:
    if options.get("stream"):
        raise TypeError("act gives one whole array; use stream() for events")
    own = {"text": task, "images": images, "output_modalities": "action"}
    return own | {"robot_state": state} | options


def speech(
    text: str, voice: str | None, response_format: str | None, options: dict[str, Any]
) -> dict[str, Any]:
    """The body for /v1/audio/speech. Unstreamed, its failures have a status and a reason."""
    if options.get("stream") or "stream_format" in options:
        raise TypeError("tts gives whole audio; use stream(output_modalities='audio') for events")
    own = {"input": text, "voice": voice, "response_format": response_format or "wav"}
    return json.loads(_as_json(_given(options | own | {"stream": False})))


def transcription(
    audio: File,
    timestamps: Timestamps,
    *,
    text: str | None = None,
    task: str | None = None,
    **options: Any,
) -> tuple[str, Parts]:
    """The route and its form. That route takes larger files than /generate does."""
    if options.get("stream") or "response_format" in options:
        raise TypeError("transcribe gives one whole Transcript; use stream(audio=...) for events")
    if timestamps not in (None, False, True, "segment", "word"):
        raise ValueError("timestamps must be 'segment' or 'word'")
    if task not in (None, "transcribe", "translate"):
        raise ValueError("task must be 'transcribe' or 'translate'")
    own = {"prompt": text, "response_format": "verbose_json" if timestamps else None}
    fields = list((_given(options) | _given(own)).items())
    if timestamps == "word":
        fields += [("timestamp_granularities[]", kind) for kind in ("segment", "word")]
    parts: Parts = [(k, (None, v if isinstance(v, str) else _as_json(v))) for k, v in fields]
    route = "/v1/audio/translations" if task == "translate" else "/v1/audio/transcriptions"
    return route, [*parts, ("file", _named(audio, "audio"))]


def _given(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _as_json(value: Any) -> str:
    def as_list(array: Any) -> Any:
        if not hasattr(array, "tolist"):
            raise TypeError(f"an option cannot be a {type(array).__name__}")
        return array.tolist()

    return json.dumps(value, default=as_list)


def _joined(value: str | Sequence[str] | None) -> str | None:
    return value if value is None or isinstance(value, str) else ",".join(value)


def _pixel_file(pixels: np.ndarray, kind: str) -> bytes:
    # Imported late, as it loads the decoders.
    from mstar.media.raw import frames_file, picture_file

    shape = _PIXEL_SHAPES[kind]
    if pixels.dtype != np.uint8 or pixels.ndim != len(shape) or pixels.shape[-1] != 3:
        raise TypeError(f"as an array, the {kind} must be uint8 [{', '.join(shape)}]")
    return picture_file(pixels) if kind == "image" else frames_file(pixels)


def _named(file: File, kind: str) -> tuple[str, bytes]:
    match file:
        case AudioBuffer():
            wav = io.BytesIO()
            file.to_wav(wav)
            return "audio.wav", wav.getvalue()
        case np.ndarray() if kind in _PIXEL_SHAPES:
            return kind, _pixel_file(file, kind)
        case bytes():
            return kind, file
        case str() | os.PathLike():
            return Path(file).name, Path(file).read_bytes()
        case (str(name), bytes(data)):
            # A part with no file name would count as a plain field.
            return name or kind, data
    raise TypeError(f"{kind} must be a path, bytes or a (name, bytes) pair, not {file!r:.60}")
