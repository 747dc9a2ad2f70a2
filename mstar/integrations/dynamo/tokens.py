"""Token mode, where the frontend applies the chat template, tokenizes and detokenizes."""

import contextlib
import secrets
from collections.abc import AsyncGenerator

from mstar.api.openai.choices import MAX_CHOICES, MAX_CHOICES_WITH_FILES, generate_choices
from mstar.api.openai.completion import Json
from mstar.api.openai.messages import media_from_url
from mstar.engine import Engine
from mstar.errors import BadRequest
from mstar.integrations.dynamo.handlers import Translate, model_options
from mstar.protocol import Chunk, GenerateRequest, Media, Message

_HANDOFF = "mstar_handoff"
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
        asked, n = _engine_request(request), request["sampling_options"].get("n") or 1
        if n > (most := MAX_CHOICES_WITH_FILES if asked.media else MAX_CHOICES):
            raise BadRequest(f"n may be {most} at most")
        async with contextlib.aclosing(generate_choices(engine, [asked], n)) as chunks:
            async for index, chunk in chunks:
                yield {"index": index} | _token_reply(engine, chunk)

    return translate


def hand_off(engine: Engine, role: str) -> Translate:
    # After a prefill that says "stop", the frontend would end the reply there.
    field, reason = (
        ("encoder_result", "stop") if role == "encode" else ("disaggregated_params", "length")
    )

    async def translate(request: Json) -> AsyncGenerator[Json]:
        handoff = await engine.hand_off(_engine_request(request))
        yield {"token_ids": [], "index": 0, "finish_reason": reason, field: {_HANDOFF: handoff}}

    return translate


def _engine_request(request: Json) -> GenerateRequest:
    sampling, stops = request["sampling_options"], request["stop_conditions"]
    output = request.get("output_options") or {}
    unsupported = {
        "min_tokens": stops.get("min_tokens") and not stops.get("ignore_eos"),
        "prompt_logprobs": output.get("prompt_logprobs") is not None,
    }
    guides = dict(sampling.get("guided_decoding") or {})
    schema = guides.pop("json", None)
    unsupported |= {f"guided_{name}": value is not None for name, value in guides.items()}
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
    if schema is not None:
        # From a response_format, or from a tool_choice that forces a call.
        options["response_format"] = {"type": "json_schema", "json_schema": {"schema": schema}}
    options |= model_options(request)
    if (request.get("routing") or {}).get("cache_salt"):
        # It asks that no other tenant's prompts be shared with, which this also gives.
        options["prefix_cache"] = False
    prefilled = (request.get("prefill_result") or {}).get("disaggregated_params")
    return GenerateRequest(
        messages=[Message("user", [*_media(request)])],
        raw_prompt=request["token_ids"],
        options={name: value for name, value in options.items() if value is not None},
        request_id=secrets.token_hex(16),
        detokenize=False,
        handoff=(prefilled or request.get("encoder_result") or {}).get(_HANDOFF),
    )


def _media(request: Json) -> list[Media]:
    """The files come apart from the messages, which say their order and `detail`."""
    messages = (request.get("extra_args") or {}).get("messages") or []
    parts = [p for m in messages if isinstance(m.get("content"), list) for p in m["content"]]
    if any(part["type"] == "input_audio" for part in parts):
        raise BadRequest("this model takes no audio")
    files = {kind: iter(found) for kind, found in (request.get("multi_modal_data") or {}).items()}
    media = [
        media_from_url(kind.removesuffix("_url"), entry.get("Url", ""), part[kind].get("detail"))
        for part in parts
        if (kind := part["type"]) in files and (entry := next(files[kind], None))
    ]
    if any(next(rest, None) for rest in files.values()):
        raise BadRequest("the request has files that none of its messages mentions")
    return media


def _token_reply(engine: Engine, chunk: Chunk) -> Json:
    reply: Json = {"token_ids": chunk.token_ids}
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
