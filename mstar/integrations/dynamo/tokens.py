"""Token mode, where the frontend applies the chat template, tokenizes and detokenizes."""

import contextlib
from collections.abc import AsyncGenerator

from mstar.engine import Engine
from mstar.errors import BadRequest
from mstar.integrations.dynamo.handlers import Translate, model_options
from mstar.protocol import Chunk, GenerateRequest, Media, Message
from mstar.tasks.completion import Json
from mstar.tasks.messages import media_from_url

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


def token_chat(engine: Engine) -> Translate:
    async def translate(request: Json) -> AsyncGenerator[Json]:
        async with contextlib.aclosing(engine.generate(_engine_request(request))) as chunks:
            async for chunk in chunks:
                yield _token_reply(engine, chunk)

    return translate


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
    options |= model_options(request)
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
