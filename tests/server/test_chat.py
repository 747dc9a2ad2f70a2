"""Choices, JSON and tools, through the `openai` package with its strict checks of replies on."""

import asyncio
import json
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest
from openai.types import ErrorObject

from tests.server.test_routes import text_of
from tests.support.checkpoints import END_TOKEN, write_tiny_decoder
from tests.support.engines import engine_for, wait_until_idle
from tests.support.http import client_of
from tests.support.tools import MARKERS, PARAMETERS, TAGGED, TOOLS, closed, write_tokenizer
from tests.test_docs import example

pytestmark = pytest.mark.filterwarnings("ignore:deprecated", "ignore:Pydantic serializer")

OPENS_CALL = END_TOKEN - 3
HELLO = [{"role": "user", "content": "Hello, and what a fine day it is for a walk."}]
SAMPLED = {"model": "test", "temperature": 1.5, "seed": 5}
ENDLESS = SAMPLED | {"extra_body": {"ignore_eos": True}}
WITH_USAGE = {"stream": True, "stream_options": {"include_usage": True}}
CALL = {"id": "a", "type": "function", "function": {"name": "roll", "arguments": '{"sides":6}'}}


@pytest.fixture(scope="module")
async def engine(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tools")
    model = write_tiny_decoder(folder, "llama", max_position_embeddings=2048)
    # Otherwise it would be hundreds of tokens until a call or the end. One feature dwarfs the rest,
    # and so acts as a bias for those two.
    model.model.embed_tokens.weight[:, 0], model.lm_head.weight[:, 0] = 100, 0
    model.lm_head.weight[[OPENS_CALL, END_TOKEN], 0] = 0.55
    model.save_pretrained(folder, max_shard_size="500KB")
    write_tokenizer(folder, TAGGED, MARKERS)
    async with engine_for("llama", folder, max_queued_requests=8) as engine:
        yield engine
        await wait_until_idle(engine)


@pytest.fixture(scope="module")
async def http(engine):
    async with client_of(engine, api_key="secret") as client:
        client.headers["authorization"] = "Bearer secret"
        yield client


@pytest.fixture(scope="module")
def client(http):
    url = str(http.base_url.join("/v1"))
    return openai.AsyncOpenAI(
        base_url=url, api_key="secret", max_retries=0, _strict_response_validation=True
    )


async def test_models(client):
    [model] = [model async for model in client.models.list()]
    assert (model.id, await client.models.retrieve("test")) == ("test", model)
    with pytest.raises(openai.NotFoundError, match="'other'"):
        await client.models.retrieve("other")


async def test_choices_differ_repeat_and_stream_as_they_come_whole(client, engine):
    asked = ENDLESS | {"messages": HELLO, "max_tokens": 12, "logprobs": True, "top_logprobs": 1}
    before = (await engine.stats()).workers[0].counters.get("prefix_hit_tokens", 0)
    whole = await client.chat.completions.create(**asked, n=4)
    hits = (await engine.stats()).workers[0].counters["prefix_hit_tokens"] - before
    one = await client.chat.completions.create(**asked)
    texts = [choice.message.content for choice in whole.choices]
    assert [choice.index for choice in whole.choices] == [0, 1, 2, 3]
    assert (len(set(texts)), texts[0]) == (4, one.choices[0].message.content)
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (
        one.usage.prompt_tokens,
        48,
    )
    assert hits >= 3 * (one.usage.prompt_tokens - 16)

    *events, last = [
        e async for e in await client.chat.completions.create(**asked, n=4, **WITH_USAGE)
    ]
    for index, text in enumerate(texts):
        parts = [event.choices[0] for event in events if event.choices[0].index == index]
        assert "".join(part.delta.content for part in parts) == text
        assert [part.delta.role for part in parts if part.delta.role] == [parts[0].delta.role]
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + ["length"]
    assert (last.usage, {event.id for event in events}) == (whole.usage, {last.id})

    neighbour = await client.chat.completions.create(**asked | {"seed": 6}, n=4)
    assert not {choice.message.content for choice in neighbour.choices} & set(texts)


async def test_a_list_of_prompts(client):
    asked, prompts = ENDLESS | {"max_tokens": 6, "n": 2, "logprobs": 1}, ["Once", "Twice upon"]
    both = await client.completions.create(prompt=prompts, **asked)
    each = [await client.completions.create(prompt=prompt, **asked) for prompt in prompts]
    assert [(choice.index, choice.text) for choice in both.choices] == list(
        enumerate(choice.text for reply in each for choice in reply.choices)
    )
    assert (both.usage.prompt_tokens, both.usage.completion_tokens) == (14, 24)
    tokens = await client.completions.create(prompt=[[1, 2], [3]], **asked)
    assert (len(tokens.choices), tokens.usage.prompt_tokens) == (4, 3)

    # The package's type for these events lacks the null finish_reason of a choice that goes on.
    lenient = openai.AsyncOpenAI(base_url=client.base_url, api_key="secret")
    texts = [""] * 4
    async for event in await lenient.completions.create(prompt=prompts, **asked, **WITH_USAGE):
        for choice in event.choices:
            texts[choice.index] += choice.text
            choice.finish_reason = choice.finish_reason or "stop"
        openai.types.Completion.model_validate(event.to_dict(), strict=True)
    assert (texts, event.usage) == ([choice.text for choice in both.choices], both.usage)


async def test_each_choice_ends_by_itself(client):
    asked = ENDLESS | {"messages": HELLO, "max_tokens": 8, "n": 3}
    full = [c.message.content for c in (await client.chat.completions.create(**asked)).choices]
    stop = full[1][4:9]
    cut = (await client.chat.completions.create(**asked, stop=stop)).choices
    assert [choice.finish_reason for choice in cut] == ["length", "stop", "length"]
    assert [choice.message.content for choice in cut] == [text.split(stop)[0] for text in full]


@pytest.mark.parametrize("stream", [False, True])
async def test_choices_fail_together_and_before_any_output(client, engine, stream):
    asked = {"model": "test", "stream": stream, "extra_body": {"ignore_eos": True}}
    before = (await wait_until_idle(engine)).workers[0].steps
    with pytest.raises(openai.BadRequestError, match="empty"):
        await client.completions.create(prompt=["Once", ""], **asked)
    with pytest.raises(openai.InternalServerError, match="queue is full"):
        await client.completions.create(prompt="Once", n=41, **asked)
    # Left to run, a choice would take over 2,000 steps.
    assert (await wait_until_idle(engine)).workers[0].steps - before < 1500


async def test_leaving_aborts_every_choice(client, engine):
    before = (await wait_until_idle(engine)).workers[0].steps
    async with await client.chat.completions.create(
        model="test", messages=HELLO, n=5, stream=True, extra_body={"ignore_eos": True}
    ) as events:
        async for event in events:
            if event.choices[0].index == 4:
                break
    assert (await wait_until_idle(engine)).workers[0].steps - before < 1500


async def test_the_package_parses_a_reply_into_its_class(client):
    class Pet(pydantic.BaseModel):
        kind: Literal["cat", "dog"]
        tame: bool

    class Home(pydantic.BaseModel):
        pets: list[Pet] = pydantic.Field(min_length=1, max_length=2)

    reply = await client.chat.completions.parse(
        messages=HELLO, response_format=Home, n=2, **SAMPLED
    )
    assert [type(choice.message.parsed) for choice in reply.choices] == [Home, Home]
    follow_up = [*HELLO, reply.choices[0].message, *HELLO]
    assert await client.chat.completions.create(model="test", messages=follow_up, max_tokens=1)


async def test_labels_and_names_leave_the_reply_as_it_is(client):
    labels = {"prompt_cache_key": "a", "safety_identifier": "b", "service_tier": "auto"}
    asked = SAMPLED | {"max_tokens": 3}
    plain = await client.chat.completions.create(messages=HELLO, **asked)
    named = await client.chat.completions.create(
        messages=[HELLO[0] | {"name": "a"}], **asked, **labels
    )
    assert named.choices == plain.choices


async def test_generate_takes_a_response_format(http):
    shape = {"type": "json_schema", "json_schema": {"schema": closed(a={"const": 1})}}
    form = {
        "text": "Hi",
        "streaming": "false",
        "model_kwargs": json.dumps({"response_format": shape}),
    }
    chunks = (await http.post("/generate", data=form)).json()["outputs"]["text"]
    assert json.loads(text_of(chunks)) == {"a": 1}


def calls_of(choice):
    calls = [
        (c.function.name, json.loads(c.function.arguments)) for c in choice.message.tool_calls or ()
    ]
    for name, arguments in calls:
        jsonschema.validate(arguments, PARAMETERS[name])
    return calls


@pytest.mark.parametrize("tool_choice", ["auto", "required"])
async def test_calls_stream_as_they_come_whole(client, tool_choice):
    """Random weights open a call now and then, so some of the choices have one."""
    asked = SAMPLED | {"messages": HELLO, "tools": TOOLS, "tool_choice": tool_choice, "n": 6}
    whole = await client.chat.completions.create(**asked, max_tokens=900)
    async with client.chat.completions.stream(**asked, max_tokens=900) as stream:
        pieces = [e async for e in stream if e.type == "tool_calls.function.arguments.delta"]
        streamed = await stream.get_final_completion()
    for choice, again in zip(whole.choices, streamed.choices, strict=True):
        assert calls_of(choice) == calls_of(again)
        assert (choice.message.content or "") == (again.message.content or "")
        assert choice.finish_reason == again.finish_reason
        assert (choice.finish_reason == "tool_calls") == bool(calls_of(choice))
        assert "<tool_call>" not in (choice.message.content or "")
    counts = [len(calls_of(choice)) for choice in whole.choices]
    ids = {call.id for choice in whole.choices for call in choice.message.tool_calls or ()}
    assert (min(counts) > 0, max(counts) > 1) == (tool_choice == "required", True)
    assert len(pieces) > len(ids) == sum(counts)


async def test_a_named_call_and_its_answer_go_back_to_the_model(client, engine):
    named = {"type": "function", "function": {"name": "roll"}}
    reply = await client.chat.completions.parse(
        messages=HELLO, tools=TOOLS, tool_choice=named, **SAMPLED
    )
    [choice] = reply.choices
    [(name, arguments)] = calls_of(choice)
    assert (name, choice.message.content, choice.finish_reason) == ("roll", None, "tool_calls")

    answer = {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": "4"}
    history = [*HELLO, choice.message.model_dump(), answer]
    call = json.dumps({"name": "roll", "arguments": arguments})
    turns = f"user: {HELLO[0]['content']}\nassistant: <tool_call>\n{call}\n</tool_call>\ntool: 4\n"
    for tool_choice, shown in {"auto": TOOLS, "none": []}.items():
        asked = SAMPLED | {"max_tokens": 1, "seed": 1}
        chat = await client.chat.completions.create(
            messages=history, tools=TOOLS, tool_choice=tool_choice, **asked
        )
        prompt = "".join(f"{json.dumps(tool)}\n" for tool in shown) + turns + "assistant:"
        assert chat.usage.prompt_tokens == len(engine.model.tokenizer.encode(prompt))


async def test_a_call_that_is_cut_says_length_and_can_be_sent_back(client, engine):
    reply = await client.chat.completions.create(
        messages=HELLO, tools=TOOLS[:1], tool_choice="required", max_tokens=44, **SAMPLED
    )
    [choice] = reply.choices
    assert (choice.finish_reason, choice.message.tool_calls[0].function.name) == (
        "length",
        "weather",
    )

    [call] = choice.message.tool_calls
    answer = {"role": "tool", "tool_call_id": call.id, "content": "Cut."}
    history = [*HELLO, choice.message, answer]
    again = await client.chat.completions.create(messages=history, max_tokens=1, **SAMPLED)
    written = json.dumps(
        {"name": "weather", "arguments": call.function.arguments}, ensure_ascii=False
    )
    turns = f"user: {HELLO[0]['content']}\nassistant: <tool_call>\n{written}\n</tool_call>\n"
    prompt = engine.model.tokenizer.encode(f"{turns}tool: Cut.\nassistant:")
    assert (call.function.arguments[0], again.usage.prompt_tokens) == ("{", len(prompt))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"n": 0}, "n: "),
        ({"n": 129}, "<= 128"),
        ({"n": 2, "seed": "x"}, "seed"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": 1}}}},
            "unusable",
        ),
        ({"response_format": {"type": "yaml"}}, "yaml"),
        ({"tools": [{"type": "custom", "custom": {}}]}, "custom"),
        ({"tools": "all"}, "tools"),
        ({"messages": [*HELLO, {"role": "tool", "content": "4"}]}, "tool_call_id"),
        (
            {"messages": [*HELLO, {"role": "tool", "content": "4", "tool_call_id": "a"}]},
            "no earlier",
        ),
        ({"messages": [HELLO[0] | {"tool_calls": [CALL]}]}, "only the role 'assistant'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_bad_requests_raise_the_packages_error(client, change, cause, stream):
    with pytest.raises(openai.BadRequestError, match=cause) as raised:
        await client.chat.completions.create(
            **{"model": "test", "messages": HELLO} | change, stream=stream
        )
    ErrorObject.model_validate(raised.value.body, strict=True)


async def test_other_errors_have_the_published_shape(client):
    failures = {
        openai.AuthenticationError: client.with_options(api_key="wrong").models.list(),
        openai.NotFoundError: client.embeddings.create(model="test", input="Hi"),
        openai.BadRequestError: client.completions.create(model="test", prompt=["a"] * 65, n=2),
    }
    for kind, asked in failures.items():
        with pytest.raises(kind) as raised:
            await asked
        ErrorObject.model_validate(raised.value.body, strict=True)


async def test_a_failure_after_the_start_raises_in_the_stream(client, engine):
    events = await client.chat.completions.create(
        model="test", messages=HELLO, n=2, stream=True, extra_body={"ignore_eos": True}
    )
    await anext(events)
    _, second_choice = engine._open
    assert engine.abort(second_choice)
    with pytest.raises(openai.APIError, match="aborted") as raised:
        _ = [event async for event in events]
    ErrorObject.model_validate(raised.value.body, strict=True)


async def test_the_documented_example_runs(http, capsys):
    code = example("guides/chat.md", "python").replace("unused", "secret")
    await asyncio.to_thread(exec, code.replace("http://localhost:8000", str(http.base_url)), {})
    assert json.loads(capsys.readouterr().out)["colour"] in ("red", "green", "blue")
