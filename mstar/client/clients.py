"""Clients of the standalone server. A refusal or a failure raises `RequestError`."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Generator
from typing import Any, Literal, Self, overload

import httpx
import numpy as np

from mstar.client import forms, live, replies
from mstar.client.forms import File, Files, Timestamps
from mstar.client.replies import Line, Lines
from mstar.client.results import AudioBuffer, Event, GenerateResult, Transcript


class MStarClient:
    """One client may be shared between threads."""

    def __init__(
        self,
        base_url: str = "http://localhost:8000",
        api_key: str | None = None,
        timeout: float = 600.0,
    ) -> None:
        self._http = httpx.Client(**forms.connection(base_url, api_key, timeout))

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

    @overload
    def generate(self, *, stream: Literal[False] = False, **request: Any) -> GenerateResult: ...
    @overload
    def generate(self, *, stream: Literal[True], **request: Any) -> Generator[Event]: ...
    def generate(
        self, *, stream: bool = False, **request: Any
    ) -> GenerateResult | Generator[Event]:
        return self.stream(**request) if stream else GenerateResult(list(self._lines(request)))

    def stream(self, **request: Any) -> Generator[Event]:
        """Closing the generator aborts the request."""
        with contextlib.closing(self._lines(request)) as lines:
            for line in lines:
                yield from replies.events(line)

    @overload
    def chat(
        self, prompt: str, *, stream: Literal[False] = False, **request: Any
    ) -> GenerateResult: ...
    @overload
    def chat(self, prompt: str, *, stream: Literal[True], **request: Any) -> Generator[Event]: ...
    def chat(self, prompt: str, **request: Any) -> GenerateResult | Generator[Event]:
        return self.generate(text=prompt, **request)

    def generate_image(self, prompt: str, **request: Any) -> bytes:
        """A PNG file."""
        return replies.image(self.generate(**forms.drawing(prompt, request)))

    def edit_image(self, prompt: str, image: Files, **request: Any) -> bytes:
        """A PNG file."""
        return self.generate_image(prompt, images=image, **request)

    @overload
    def tts(
        self, text: str, voice: str | None = None, *, response_format: None = None, **options: Any
    ) -> AudioBuffer: ...
    @overload
    def tts(
        self, text: str, voice: str | None = None, *, response_format: str, **options: Any
    ) -> bytes: ...
    def tts(
        self,
        text: str,
        voice: str | None = None,
        *,
        response_format: str | None = None,
        **options: Any,
    ) -> AudioBuffer | bytes:
        """Samples, or with `response_format` a file of that kind."""
        body = forms.speech(text, voice, response_format, options)
        response = self._http.post("/v1/audio/speech", json=body)
        return replies.speech(response, response_format, options)

    def models(self) -> list[str]:
        """The names that `model` may have: the served one, and then its adapters'."""
        return replies.models(self._http.get("/v1/models"))

    def voices(self) -> list[str]:
        return replies.voices(self._http.get("/v1/audio/voices"))

    def transcribe(
        self, audio: File, *, timestamps: Timestamps = None, **options: Any
    ) -> Transcript:
        route, parts = forms.transcription(audio, timestamps, **options)
        return replies.transcript(self._http.post(route, files=parts), options)

    def act(self, task: str, images: Files, state: Any = None, **options: Any) -> np.ndarray:
        """A robot's next actions, [steps, columns]."""
        return self.generate(**forms.observation(task, images, state, options)).tensors[0]

    def call(self, **request: Any) -> contextlib.AbstractContextManager[live.Call]:
        """A live call, for a `with` block. Leaving the block hangs up."""
        return live.open_call(self._http, request)

    def _lines(self, request: dict[str, Any]) -> Generator[Line]:
        with self._http.stream("POST", "/generate", files=forms.form(**request)) as response:
            if not response.is_success:
                response.read()
                raise replies.refusal(response)
            with Lines() as lines:
                for data in response.iter_bytes():
                    yield from lines.feed(data)


class AsyncMStarClient:
    """`MStarClient` for asyncio. Iterate over `stream`, and await the other methods."""

    def __init__(
        self,
        base_url: str = "http://localhost:8000",
        api_key: str | None = None,
        timeout: float = 600.0,
    ) -> None:
        self._http = httpx.AsyncClient(**forms.connection(base_url, api_key, timeout))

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

    @overload
    async def generate(
        self, *, stream: Literal[False] = False, **request: Any
    ) -> GenerateResult: ...
    @overload
    async def generate(self, *, stream: Literal[True], **request: Any) -> AsyncGenerator[Event]: ...
    async def generate(
        self, *, stream: bool = False, **request: Any
    ) -> GenerateResult | AsyncGenerator[Event]:
        if stream:
            return self.stream(**request)
        return GenerateResult([line async for line in self._lines(request)])

    async def stream(self, **request: Any) -> AsyncGenerator[Event]:
        async with contextlib.aclosing(self._lines(request)) as lines:
            async for line in lines:
                for event in replies.events(line):
                    yield event

    @overload
    async def chat(
        self, prompt: str, *, stream: Literal[False] = False, **request: Any
    ) -> GenerateResult: ...
    @overload
    async def chat(
        self, prompt: str, *, stream: Literal[True], **request: Any
    ) -> AsyncGenerator[Event]: ...
    async def chat(self, prompt: str, **request: Any) -> GenerateResult | AsyncGenerator[Event]:
        return await self.generate(text=prompt, **request)

    async def generate_image(self, prompt: str, **request: Any) -> bytes:
        return replies.image(await self.generate(**forms.drawing(prompt, request)))

    async def edit_image(self, prompt: str, image: Files, **request: Any) -> bytes:
        return await self.generate_image(prompt, images=image, **request)

    @overload
    async def tts(
        self, text: str, voice: str | None = None, *, response_format: None = None, **options: Any
    ) -> AudioBuffer: ...
    @overload
    async def tts(
        self, text: str, voice: str | None = None, *, response_format: str, **options: Any
    ) -> bytes: ...
    async def tts(
        self,
        text: str,
        voice: str | None = None,
        *,
        response_format: str | None = None,
        **options: Any,
    ) -> AudioBuffer | bytes:
        body = forms.speech(text, voice, response_format, options)
        response = await self._http.post("/v1/audio/speech", json=body)
        return replies.speech(response, response_format, options)

    async def models(self) -> list[str]:
        return replies.models(await self._http.get("/v1/models"))

    async def voices(self) -> list[str]:
        return replies.voices(await self._http.get("/v1/audio/voices"))

    async def transcribe(
        self, audio: File, *, timestamps: Timestamps = None, **options: Any
    ) -> Transcript:
        route, parts = await asyncio.to_thread(forms.transcription, audio, timestamps, **options)
        return replies.transcript(await self._http.post(route, files=parts), options)

    async def act(self, task: str, images: Files, state: Any = None, **options: Any) -> np.ndarray:
        return (await self.generate(**forms.observation(task, images, state, options))).tensors[0]

    def call(self, **request: Any) -> contextlib.AbstractAsyncContextManager[live.AsyncCall]:
        """For an `async with` block."""
        return live.open_async_call(self._http, request)

    async def _lines(self, request: dict[str, Any]) -> AsyncGenerator[Line]:
        # Making the form reads the files.
        parts = await asyncio.to_thread(forms.form, **request)
        async with self._http.stream("POST", "/generate", files=parts) as response:
            if not response.is_success:
                await response.aread()
                raise replies.refusal(response)
            with Lines() as lines:
                async for data in response.aiter_bytes():
                    for line in lines.feed(data):
                        yield line
