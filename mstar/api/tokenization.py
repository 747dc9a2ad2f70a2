"""vLLM's routes from text to token ids and back."""

import asyncio
from typing import Annotated, Any

from msgspec import Meta, Struct

from mstar.api.fields import Json, given_fields
from mstar.api.foreign_fields import without_inert
from mstar.api.models import choose_adapter
from mstar.api.openai.spoken_chat import chat_completion
from mstar.config.strict import convert
from mstar.engine import Engine
from mstar.errors import BadRequest, RequestError
from mstar.graph import Model, Recogniser, TextModel, TextPrompt

# The context is no limit here, since clients count tokens to find out what to cut.
_MAX_CHARACTERS, _MAX_TOKENS = 1 << 22, 1 << 20


class TokenizeBody(Struct, kw_only=True):
    """With `messages` in place of the prompt, the other fields are those of a chat."""

    model: str = ""
    prompt: str | None = None
    # By default only for a prompt, since a chat template writes its own.
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class DetokenizeBody(Struct, kw_only=True):
    model: str = ""
    tokens: Annotated[list[Annotated[int, Meta(ge=0, lt=2**31)]], Meta(max_length=_MAX_TOKENS)]


def takes_text_prompts(model: Model) -> bool:
    return isinstance(model, TextModel) and not isinstance(model, Recogniser)


async def tokenize(engine: Engine, name: str, data: Any) -> Json:
    model, fields = _text_model(engine), without_inert(given_fields(data))
    if ("prompt" in fields) == ("messages" in fields):
        raise BadRequest("send either 'prompt' or 'messages'")
    own = {k: v for k, v in fields.items() if k in TokenizeBody.__struct_fields__}
    body = convert(fields if "prompt" in fields else own, TokenizeBody, BadRequest)
    choose_adapter(engine, name, body.model)
    if body.prompt is None:
        chat = {k: v for k, v in fields.items() if k not in own}
        ids = await _chat_ids(engine, name, chat, bool(body.add_special_tokens))
    else:
        special = body.add_special_tokens is not False
        ids = await asyncio.to_thread(_encode, model, body.prompt, special)
    texts = None
    if body.return_token_strs:
        texts = await asyncio.to_thread(list, map(model.tokenizer.backend.id_to_token, ids))
    limit = engine.max_model_len
    return {"count": len(ids), "max_model_len": limit, "tokens": ids, "token_strs": texts}


async def detokenize(engine: Engine, name: str, data: Any) -> Json:
    model = _text_model(engine)
    body = convert(without_inert(given_fields(data)), DetokenizeBody, BadRequest)
    choose_adapter(engine, name, body.model)
    if (size := model.text_vocab_size) and max(body.tokens, default=0) >= size:
        raise BadRequest(f"token ids must be between 0 and {size - 1}")
    return {"prompt": await asyncio.to_thread(model.tokenizer.decode, body.tokens, special=True)}


def _text_model(engine: Engine) -> TextModel:
    if not takes_text_prompts(model := engine.model):
        raise RequestError(f"model {engine.config.model!r} takes no text prompts", 404)
    assert isinstance(model, TextModel)
    return model


async def _chat_ids(engine: Engine, name: str, fields: Json, special: bool) -> list[int]:
    model = _text_model(engine)
    request = (await asyncio.to_thread(chat_completion, engine, name, fields)).request
    if request.media:
        # How many tokens a file takes is known only once it is decoded.
        request.options["add_special_tokens"] = special
        prompt = await engine.prepare(request)
        assert isinstance(prompt, TextPrompt)
        return prompt.ids
    convert(request.options, model.options_type, BadRequest)
    _check_length(request.text)
    return await asyncio.to_thread(lambda: _encode(model, model.render_chat(request), special))


def _encode(model: TextModel, text: str, special: bool) -> list[int]:
    _check_length(text)
    return model.tokenizer.encode(text, special=special)


def _check_length(text: str) -> None:
    if len(text) > _MAX_CHARACTERS:
        raise BadRequest(f"a text to tokenize may have {_MAX_CHARACTERS} characters")
