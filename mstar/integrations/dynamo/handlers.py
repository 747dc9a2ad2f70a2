"""Translates between Dynamo's requests and the engine's."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncGenerator, Callable
from typing import Any

from dynamo.llm.exceptions import EngineShutdown, HttpError, InvalidArgument

from mstar.engine import Engine
from mstar.errors import BadRequest, RequestError
from mstar.protocol import Chunk, GenerateRequest, Media, Message
from mstar.tasks.chat import ChatCompletion
from mstar.tasks.completion import Json
from mstar.tasks.messages import media_from_url

log = logging.getLogger(__name__)

Translate = Callable[[Json], AsyncGenerator[Json]]
Handler = Callable[[Json, Any], AsyncGenerator[Json]]

_SAME_NAMED_OPTIONS = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "seed",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
)


def as_handler(engine: Engine, translate: Translate) -> Handler:
    """Adds cancellation and Dynamo's error types."""

    async def handle(request: Json, context: Any) -> AsyncGenerator[Json]:
        # Dynamo does not interrupt a handler whose client has gone, so the work runs beside it.
        replies: asyncio.Queue[Json | None] = asyncio.Queue(1)

        async def produce() -> None:
            async with contextlib.aclosing(translate(request)) as events:
                async for event in events:
                    await replies.put(event)

        work = asyncio.create_task(produce())
        stopped = context.async_killed_or_stopped()
        stopped.add_done_callback(lambda _: work.cancel())
        # With a reply still queued there is no need to wake the loop below: it checks `work`.
        work.add_done_callback(lambda _: None if replies.full() else replies.put_nowait(None))
        try:
            while not (work.done() and replies.empty()) and (reply := await replies.get()):
                yield reply
            if not work.cancelled() and (error := work.exception()):
                raise _for_dynamo(error, engine) from error
        finally:
            work.cancel()
            stopped.cancel()

    return handle


def _for_dynamo(error: BaseException, engine: Engine) -> Exception:
    if not isinstance(error, RequestError):
        # Dynamo would report a ValueError or TypeError of ours as the client's fault.
        log.error("A Dynamo request failed", exc_info=error)
        return RuntimeError(repr(error))
    if error.status == 400:
        return InvalidArgument(str(error))
    if engine.health():
        # This also makes routers avoid us, so one request's 503 must not raise it.
        return EngineShutdown(str(error))
    return HttpError(error.status, str(error))


def text_chat(engine: Engine, name: str) -> Translate:
    def translate(request: Json) -> AsyncGenerator[Json]:
        # These are for the frontend, which also decides whether its client gets a stream.
        body = {
            key: value
            for key, value in request.items()
            if key not in ("nvext", "stream_options", "mm_processor_kwargs")
        }
        options = _model_options(request)
        task = ChatCompletion(engine, name, body | options)
        wishes = request.get("stream_options") or {}
        task.include_usage = bool(wishes.get("include_usage") or not task.stream)
        return task.events()

    return translate


def token_chat(engine: Engine) -> Translate:
    async def translate(request: Json) -> AsyncGenerator[Json]:
        async with contextlib.aclosing(engine.generate(_engine_request(request))) as chunks:
            async for chunk in chunks:
                yield _token_reply(engine, chunk)

    return translate


def _model_options(request: Json) -> Json:
    """The one field whose contents the frontend lets through unchecked."""
    options = request.get("mm_processor_kwargs") or {}
    if not isinstance(options, dict):
        raise BadRequest("mm_processor_kwargs must be a JSON object")
    return options


def _engine_request(request: Json) -> GenerateRequest:
    sampling, stops = request["sampling_options"], request["stop_conditions"]
    output = request.get("output_options") or {}
    unsupported = {
        "n above 1": (sampling.get("n") or 1) > 1,
        "response_format": sampling.get("guided_decoding"),
        "min_tokens": stops.get("min_tokens") and not stops.get("ignore_eos"),
        "prompt_logprobs": output.get("prompt_logprobs") is not None,
    }
    passed_on = (request.get("extra_args") or {}).get("sampling_options") or {}
    unsupported |= {name: value not in (None, [], {}) for name, value in passed_on.items()}
    if asked := [name for name, given in unsupported.items() if given]:
        raise BadRequest(f"not supported: {', '.join(asked)}")
    # Stop strings are left out: the frontend cuts the text at them, and then cancels us.
    options = {name: sampling.get(name) for name in _SAME_NAMED_OPTIONS} | {
        "max_output_tokens": stops.get("max_tokens"),
        "ignore_eos": stops.get("ignore_eos"),
        "stop_token_ids": (stops.get("stop_token_ids") or [])
        + (stops.get("stop_token_ids_hidden") or []),
        "logprobs": output.get("logprobs"),
    }
    options |= _model_options(request)
    return GenerateRequest(
        messages=[Message("user", [*_media(request)])],
        raw_prompt=request["token_ids"],
        options={name: value for name, value in options.items() if value is not None},
        detokenize=False,
    )


def _media(request: Json) -> list[Media]:
    """The files come apart from the messages, which still say each picture's `detail`."""
    messages = (request.get("extra_args") or {}).get("messages") or []
    parts = [p for m in messages if isinstance(m.get("content"), list) for p in m["content"]]
    if any(part["type"] == "input_audio" for part in parts):
        raise BadRequest("this model takes no audio")
    details = iter(part["image_url"].get("detail") for part in parts if part["type"] == "image_url")
    return [
        media_from_url(
            kind.removesuffix("_url"),
            entry.get("Url", ""),
            next(details, None) if kind == "image_url" else None,
        )
        for kind, entries in (request.get("multi_modal_data") or {}).items()
        for entry in entries
    ]


def _token_reply(engine: Engine, chunk: Chunk) -> Json:
    reply: Json = {"index": 0, "token_ids": chunk.token_ids}
    if chunk.logprobs:
        decode = engine.model.tokenizer.decode
        reply["log_probs"] = [entry.chosen for entry in chunk.logprobs]
        reply["top_logprobs"] = [
            [
                {
                    "rank": rank,
                    "token_id": token,
                    "token": decode([token], special=True),
                    "logprob": value,
                }
                for rank, (token, value) in enumerate(entry.top, 1)
            ]
            for entry in chunk.logprobs
        ]
    if chunk.usage:
        reply |= {"finish_reason": chunk.finish_reason, "completion_usage": chunk.usage.as_dict()}
    if chunk.stop_token is not None:
        # The frontend hides it, and counts it as we do.
        reply["token_ids"] = [*chunk.token_ids, chunk.stop_token]
    return reply
