"""Reasoning, the chat template's options and tool calls, through the `openai` client."""

import contextlib
import json

import numpy as np
import openai
import pytest

from mstar.integrations.kserve.request import InferRequest
from mstar.integrations.kserve.response import InferResponse
from tests.support import tools
from tests.support.engines import engine_for, reply_to
from tests.support.http import client_of
from tests.support.scripted import ANSWER, PAINT, PAINTED, REASONING, write_scripted

pytestmark = pytest.mark.slow

HELLO = [{"role": "user", "content": "Hello"}]
OPENS = {"chat_template_kwargs": {"opens": True}}


@contextlib.asynccontextmanager
async def serving(folder):
    async with (
        engine_for("llama", folder) as engine,
        client_of(engine) as http,
        openai.AsyncOpenAI(base_url=f"{http.base_url}/v1", api_key="x", max_retries=0) as client,
    ):
        yield engine, client


@pytest.fixture(scope="module")
async def served(tmp_path_factory):
    async with serving(write_scripted(tmp_path_factory.mktemp("thinker"))) as both:
        yield both


async def chat(client, messages=HELLO, **fields):
    """The whole reply, which a stream must agree with."""
    body = {"model": "test", "messages": messages, "extra_body": {"max_tokens": 200} | fields}
    whole = await client.chat.completions.create(**body)
    async with client.chat.completions.stream(**body, stream_options={"include_usage": True}) as s:
        async for _ in s:
            streamed = s.current_completion_snapshot
    assert (summary(streamed), streamed.usage) == (summary(whole), whole.usage)
    return whole


def summary(reply):
    message = reply.choices[0].message
    reasoning = message.model_extra.get("reasoning")
    assert reasoning == message.model_extra.get("reasoning_content")
    calls = [(c.function.name, json.loads(c.function.arguments)) for c in message.tool_calls or ()]
    return (
        reasoning,
        (message.content or "").lstrip("\n") or None,
        calls,
        reply.choices[0].finish_reason,
    )


@pytest.mark.parametrize(
    ("fields", "expected", "count"),
    [
        ({}, (REASONING, ANSWER, [], "stop"), 4),
        (OPENS | {"n": 2}, (REASONING, ANSWER, [], "stop"), 8),
        (OPENS | {"max_tokens": 2}, ("Hm", None, [], "length"), 2),
        ({"include_reasoning": False}, (None, ANSWER, [], "stop"), 4),
        ({"reasoning_effort": "none"}, (None, ANSWER, [], "stop"), 0),
        ({"chat_template_kwargs": {"enable_thinking": False}}, (None, ANSWER, [], "stop"), 0),
        ({"reasoning_effort": "none", "enable_thinking": True}, (REASONING, ANSWER, [], "stop"), 4),
        ({"structured_outputs": {"choice": ["yes"]}}, (REASONING, "yes", [], "stop"), 4),
        (OPENS | {"guided_json": {"const": 17}}, (REASONING, "17", [], "stop"), 4),
        (
            {"tools": PAINT, "tool_choice": "required", "parallel_tool_calls": False},
            (REASONING, None, [("paint", PAINTED)], "tool_calls"),
            4,
        ),
    ],
)
async def test_reasoning_comes_apart_from_the_answer(served, fields, expected, count):
    reply = await chat(served[1], **fields)
    details = reply.usage.completion_tokens_details
    assert (summary(reply), details.reasoning_tokens) == (expected, count)


async def test_keywords_reach_the_template_as_text(served):
    async def count(**keywords):
        reply = await chat(served[1], chat_template_kwargs=keywords, max_tokens=1)
        return reply.usage.prompt_tokens

    plain = await count()
    assert await count(preface="<|end|>") == plain + len("<|end|>")
    assert await count(clear_thinking=True, thinking_budget=5, preface=None) == plain


async def test_the_final_message_can_be_continued(served):
    async def after(text, **fields):
        messages = [*HELLO, {"role": "assistant", "content": text}]
        return await chat(served[1], messages, **fields)

    answer = await after("O", continue_final_message=True, add_generation_prompt=False)
    assert summary(answer) == (None, "K", [], "stop")
    assert answer.usage.prompt_tokens == len("user: Hello\nassistant: O")
    thought = await after("<think>H", continue_final_message=True)
    assert summary(thought) == ("m.", ANSWER, [], "stop")
    ended = await after("O", add_generation_prompt=False)
    assert ended.usage.prompt_tokens == answer.usage.prompt_tokens + 1


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        *(
            ({"chat_template_kwargs": {name: []}}, f"may not set '{name}'")
            for name in ("messages", "tools", "eos_token", "chat_template", "range")
        ),
        ({"chat_template_kwargs": {"enable_thinkng": False}}, "did you mean 'enable_thinking'"),
        ({"chat_template_kwargs": {"enable_thinking": "false"}}, "true or false"),
        ({"chat_template_kwargs": {"documents": 1}}, "chat template refused"),
        ({"chat_template_kwargs": "enable_thinking"}, "chat_template_kwargs"),
        ({"reasoning_effort": "lots"}, "reasoning_effort"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "cannot both"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_bad_template_options_are_refused(served, fields, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        await chat(served[1], **fields)


async def test_a_raw_prompt_keeps_its_reasoning_in_the_text(served):
    engine = served[0]
    assert (await reply_to(engine, raw=":")).text == f"<think>{REASONING}</think>{ANSWER}"
    assert (await reply_to(engine, raw=":", guided_choice=["yes"])).text == "yes"
    opened = await reply_to(engine, raw="<think>", guided_choice=["yes"])
    assert opened.text == f"{REASONING}</think>yes"


async def test_tensor_frontends_give_the_reasoning_as_metadata(served):
    engine, flag = served[0], np.array([True])
    inputs = {"apply_chat_template": flag, "return_metadata": flag}
    inputs["text_input"] = np.array([b"Hello"], object)
    inputs["sampling_parameters"] = np.array(
        [json.dumps(OPENS | {"guided_regex": "y"}).encode()], object
    )
    request = InferRequest(engine.model, inputs, {})
    response = InferResponse(engine.model, request)
    async for chunk in engine.generate(request.to_engine()):
        response.add(0, chunk)
    outputs = await response.take()
    assert outputs["text_output"][0] == b"y"
    assert json.loads(outputs["metadata"][0]) == {"reasoning": REASONING}


async def test_mistral_marks_reasoning_and_calls_with_special_tokens(tmp_path):
    template = tools.MISTRAL_ARGS + "{% if opens %}[THINK]{% endif %}"
    async with serving(write_scripted(tmp_path, template, ("[THINK]", "[/THINK]"))) as (_, client):
        named = {"type": "function", "function": {"name": "paint"}}
        reply = await chat(client, tools=PAINT, tool_choice=named)
        assert summary(reply) == (REASONING, None, [("paint", PAINTED)], "tool_calls")
        message = reply.choices[0].message.model_dump(exclude_none=True)
        [call] = message["tool_calls"]
        assert (len(call["id"]), call["id"].isalnum()) == (9, True)
        # A history may come from another model.
        for given in (call["id"], "call_1", "chatcmpl-tool-0123456789abcdef"):
            call["id"] = given
            result = {"role": "tool", "tool_call_id": call["id"], "content": "Done"}
            reply = await chat(client, [*HELLO, message, result], tools=PAINT)
            assert summary(reply) == (REASONING, ANSWER, [], "stop")
        # This template has no switch.
        assert summary(await chat(client, reasoning_effort="none", max_tokens=2))[0] is None
        with pytest.raises(openai.BadRequestError, match="cannot be switched off"):
            await chat(client, reasoning_effort="none", **OPENS)
