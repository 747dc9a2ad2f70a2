"""Answers a request that comes as token ids, or hands it off to the next role."""

import contextlib
from collections.abc import AsyncGenerator

from mstar.api.fields import Json
from mstar.api.models import choose_adapter
from mstar.api.openai.choices import Choices, generate_choices
from mstar.api.openai.messages import media_from_url
from mstar.api.options import parse_request
from mstar.engine import Engine
from mstar.errors import BadRequest
from mstar.graph import Model
from mstar.graph.template_options import asks_to_think
from mstar.integrations.dynamo.text_mode import extra_fields, scheduling_fields
from mstar.integrations.dynamo.token_mode.mistral import MistralRewriter
from mstar.integrations.dynamo.token_mode.refusals import Refusals
from mstar.protocol import Chunk, GenerateRequest, Media, Message, Usage

_HANDOFF = "mstar_handoff"


class TokenPrompts:
    """Makes the frontend's token ids into the prompt that the other frontends would give."""

    def __init__(self, model: Model) -> None:
        self._refusals = Refusals(model)
        self._start = _start_tokens(model)

    def read(self, ids: list[int]) -> list[int]:
        self._refusals.check(ids)
        return ids if ids[: len(self._start)] == self._start else self._start + ids


def _start_tokens(model: Model) -> list[int]:
    """Those that the tokenizer puts before a text, and the frontend leaves out.

    The worker cannot tell a completion from a chat, so there are none unless chats have them too.
    """
    tokenizer = model.tokenizer
    marked = tokenizer.encode("a", special=True)
    start = marked[: marked.index(tokenizer.encode("a")[0])]
    # A checkpoint with no template of any use gets only completions.
    with contextlib.suppress(BadRequest):
        has_parts = len(model.input_modalities) > 1
        chat = tokenizer.render_chat([Message("user", ["a"])], typed_parts=has_parts)
        return start if tokenizer.encode(chat)[: len(start)] == start else []
    return start


async def token_chat(
    engine: Engine, name: str, prompts: TokenPrompts, request: Json
) -> AsyncGenerator[Json]:
    asked, n = _engine_request(engine, name, prompts, request)
    scores: list[list[Json | None]] = [[] for _ in range(n)]
    rewriters = [MistralRewriter(engine.model) for _ in range(n)]
    async with contextlib.aclosing(generate_choices(engine, [asked], n)) as chunks:
        async for index, chunk in chunks:
            if "prompt_logprobs" in chunk.metadata:
                scores[index] += chunk.metadata["prompt_logprobs"]
                continue
            rewriters[index].rewrite(chunk)
            reply = {"index": index} | _token_reply(engine, chunk)
            if chunk.usage and scores[index]:
                # The frontend looks for them in the last chunk.
                reply["engine_data"] = {"prompt_logprobs": scores[index]}
            yield reply


async def hand_off(
    engine: Engine, name: str, prompts: TokenPrompts, role: str, request: Json
) -> AsyncGenerator[Json]:
    # After a prefill that says "stop", the frontend would end the reply there.
    field, reason = (
        ("encoder_result", "stop") if role == "encode" else ("disaggregated_params", "length")
    )
    handoff = await engine.hand_off(_engine_request(engine, name, prompts, request)[0])
    yield {"token_ids": [], "index": 0, "finish_reason": reason, field: {_HANDOFF: handoff}}


def _engine_request(
    engine: Engine, name: str, prompts: TokenPrompts, request: Json
) -> tuple[GenerateRequest, int]:
    """And the number of choices."""
    extra = extra_fields(request)
    fields = _client_fields(request) | scheduling_fields(request.get("routing") or {}) | extra
    choices, options = parse_request(engine.model, fields, Choices)
    if extra.get("skip_special_tokens") is False:
        raise BadRequest(
            "the frontend detokenizes, so skip_special_tokens must be a top-level field"
        )
    if "stop" not in extra:
        # The frontend cuts the text at the stop strings, and then cancels us.
        options.pop("stop", None)
    prefilled = (request.get("prefill_result") or {}).get("disaggregated_params")
    asked = GenerateRequest(
        messages=[Message("user", [*_media(request)])],
        raw_prompt=prompts.read(request["token_ids"]),
        options=options,
        detokenize=False,
        handoff=(prefilled or request.get("encoder_result") or {}).get(_HANDOFF),
        adapter=choose_adapter(engine, name, request.get("model")),
    )
    return asked, choices.n


def _client_fields(request: Json) -> Json:
    """Under their usual names. The frontend sorts them into four places."""
    fields = request["sampling_options"] | request["stop_conditions"]
    passed_on = (request.get("extra_args") or {}).get("sampling_options") or {}
    fields |= {name: value for name, value in passed_on.items() if value not in ([], {})}
    for name in ("logprobs", "prompt_logprobs"):
        fields[name] = (request.get("output_options") or {}).get(name)
    # The frontend sees to this itself.
    fields.pop("include_stop_str_in_output", None)
    hidden = fields.pop("stop_token_ids_hidden", None) or []
    fields["stop_token_ids"] = (fields.get("stop_token_ids") or []) + hidden or None
    # It lowers the limit for a prefill worker and after a migration, so that is not the client's.
    limit = fields["max_output_tokens"] = fields.pop("max_tokens", None)
    if limit and fields.get("min_tokens"):
        fields["min_tokens"] = min(fields["min_tokens"], limit)
    parsing = (request.get("extra_args") or {}).get("reasoning_parser_kwargs") or {}
    if asks_to_think(parsing) is False:
        fields["reasoning_effort"] = "none"
    guides = dict(fields.pop("guided_decoding", None) or {})
    if (schema := guides.pop("json", None)) is not None:
        # From a response_format, or from a tool_choice that forces a call.
        fields["response_format"] = {"type": "json_schema", "json_schema": {"schema": schema}}
    return fields | {f"guided_{name}": value for name, value in guides.items()}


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
    if count := chunk.metadata.get("prompt_tokens"):
        # At a stop string the frontend never reads our last chunk, and would count a picture as 1.
        reply["completion_usage"] = Usage(count).as_dict()
    if chunk.usage:
        reply |= {"finish_reason": chunk.finish_reason, "completion_usage": chunk.usage.as_dict()}
    if chunk.stop_token is not None:
        # The frontend hides it, and counts it as we do.
        reply["token_ids"] = [*chunk.token_ids, chunk.stop_token]
    return reply
