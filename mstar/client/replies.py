"""Reading the server's responses, for the sync and async clients alike."""

import io
import json
import warnings
import wave
from collections.abc import Iterator
from typing import Any, Self

import httpx

from mstar.client.results import (
    AudioBuffer,
    Event,
    GenerateResult,
    Segment,
    Transcript,
    Word,
    to_event,
)
from mstar.errors import RequestError, SpeechTruncated

Line = dict[str, Any]
CUT_OFF = "the connection closed before the reply was complete"


def refusal(response: httpx.Response) -> RequestError:
    try:
        body = response.json()
        reason = body["detail"] if "detail" in body else body["error"]["message"]
    except (ValueError, LookupError, TypeError):
        reason = response.text or response.reason_phrase
    return RequestError(str(reason), response.status_code)


def _accepted(response: httpx.Response) -> httpx.Response:
    if not response.is_success:
        raise refusal(response)
    return response


def _warn_if_cut(response: httpx.Response, options: dict[str, Any]) -> None:
    """Files and transcripts have no `finish_reason` for the caller to look at."""
    cut = response.headers.get("x-finish-reason") == "length"
    if cut and options.get("max_output_tokens") is None:
        warnings.warn("the reply reached the model's length limit, and was cut", stacklevel=4)


class Lines:
    """Cuts NDJSON into lines. httpx would also cut at U+2028, which JSON text may hold.

    Leaving the block raises if the reply stopped short of its last line.
    """

    def __init__(self) -> None:
        self._pending = bytearray()
        self._complete = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> None:
        broken = isinstance(error, httpx.RemoteProtocolError | httpx.ReadError)
        if broken or (error is None and not self._complete):
            raise RequestError(CUT_OFF, 502) from error

    def feed(self, data: bytes) -> list[Line]:
        self._pending += data
        if b"\n" not in data:
            return []
        *whole, self._pending = self._pending.split(b"\n")
        lines = [json.loads(line) for line in whole]
        self._complete = (
            lines[-1]["modality"] == "error" or "finish_reason" in lines[-1]["metadata"]
        )
        return lines


def events(line: Line) -> Iterator[Event]:
    """Events have no finish reason, so speech that was cut raises after its last one."""
    if event := to_event(line):
        yield event
    if line["metadata"].get("truncated"):
        raise SpeechTruncated


def image(result: GenerateResult) -> bytes:
    if not result.images:
        raise RequestError("the reply has no image")
    return result.images[0]


def speech(
    response: httpx.Response, response_format: str | None, options: dict[str, Any]
) -> AudioBuffer | bytes:
    _warn_if_cut(_accepted(response), options)
    if response_format:
        return response.content
    with wave.open(io.BytesIO(response.content)) as file:
        pcm, rate = file.readframes(file.getnframes()), file.getframerate()
    return AudioBuffer(pcm, rate, response.headers.get("x-finish-reason", "stop"))


def models(response: httpx.Response) -> list[str]:
    return [card["id"] for card in _accepted(response).json()["data"]]


def voices(response: httpx.Response) -> list[str]:
    return _accepted(response).json()["voices"]


def _timed(entry: dict[str, Any], key: str) -> tuple[str, float, float]:
    return entry[key].strip(), entry["start"], entry["end"]


def transcript(response: httpx.Response, options: dict[str, Any]) -> Transcript:
    _warn_if_cut(_accepted(response), options)
    body = response.json()
    result = Transcript(body["text"])
    result.language, result.duration = body.get("language"), body.get("duration")
    result.segments = [Segment(*_timed(entry, "text")) for entry in body.get("segments") or ()]
    result.words = [Word(*_timed(entry, "word")) for entry in body.get("words") or ()]
    return result
