"""Clients of the standalone server's /generate. A refusal or failure raises `RequestError`."""

import contextlib
import json
from collections.abc import AsyncGenerator, Generator
from typing import Any, Self

import httpx

from mstar.client.forms import Files, connection, form, refusal
from mstar.client.results import Event, GenerateResult, to_event


class MStarClient:
    def __init__(
        self,
        base_url: str = "http://localhost:8000",
        api_key: str | None = None,
        timeout: float = 600.0,
    ) -> None:
        self._http = httpx.Client(**connection(base_url, api_key, timeout))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._http.close()

    def health(self) -> bool:
        with contextlib.suppress(httpx.TransportError):
            return self._http.get("/health").is_success
        return False

    def generate(
        self, *, stream: bool = False, **request: Any
    ) -> GenerateResult | Generator[Event]:
        return self.stream(**request) if stream else self._whole(request)

    def stream(self, **request: Any) -> Generator[Event]:
        """Closing the generator aborts the request."""
        with contextlib.closing(self._lines(request)) as lines:
            yield from filter(None, map(to_event, lines))

    def chat(self, prompt: str, **request: Any) -> GenerateResult | Generator[Event]:
        return self.generate(text=prompt, **request)

    def transcribe(self, audio: Files, **request: Any) -> str:
        return self._whole(request | {"audio": audio}).text.strip()

    def _whole(self, request: dict[str, Any]) -> GenerateResult:
        return GenerateResult(list(self._lines(request)))

    def _lines(self, request: dict[str, Any]) -> Generator[dict[str, Any]]:
        with self._http.stream("POST", "/generate", files=form(**request)) as response:
            if not response.is_success:
                response.read()
                raise refusal(response)
            yield from map(json.loads, response.iter_lines())


class AsyncMStarClient:
    """`generate` always gives the whole reply here; iterate over `stream` for its events."""

    def __init__(
        self,
        base_url: str = "http://localhost:8000",
        api_key: str | None = None,
        timeout: float = 600.0,
    ) -> None:
        self._http = httpx.AsyncClient(**connection(base_url, api_key, timeout))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._http.aclose()

    async def health(self) -> bool:
        with contextlib.suppress(httpx.TransportError):
            return (await self._http.get("/health")).is_success
        return False

    async def generate(self, **request: Any) -> GenerateResult:
        return GenerateResult([line async for line in self._lines(request)])

    async def stream(self, **request: Any) -> AsyncGenerator[Event]:
        async with contextlib.aclosing(self._lines(request)) as lines:
            async for line in lines:
                if event := to_event(line):
                    yield event

    async def chat(self, prompt: str, **request: Any) -> GenerateResult:
        return await self.generate(text=prompt, **request)

    async def transcribe(self, audio: Files, **request: Any) -> str:
        return (await self.generate(audio=audio, **request)).text.strip()

    async def _lines(self, request: dict[str, Any]) -> AsyncGenerator[dict[str, Any]]:
        async with self._http.stream("POST", "/generate", files=form(**request)) as response:
            if not response.is_success:
                await response.aread()
                raise refusal(response)
            async for line in response.aiter_lines():
                yield json.loads(line)
