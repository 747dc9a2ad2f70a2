"""/v1/responses, /tokenize and the context length, with the `openai` package's strict checks."""

import json

import openai
import pydantic
import pytest
from tokenizers import Tokenizer
from tokenizers.processors import TemplateProcessing

from mstar.errors import RequestError
from mstar.protocol import Chunk
from tests.support.checkpoints import END_TOKEN
from tests.support.engines import engine_for, wait_until_idle
from tests.support.http import client_of
from tests.support.samples import b64, circle, encoded
from tests.support.tools import closed
from tests.toys.scripted import FORECAST, GREETING, THOUGHT, WEATHER, write_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore:Pydantic serializer")

CITY = closed(city={"type": "string"})
FUNCTIONS = [{"name": name, "parameters": CITY, "strict": True} for name in ("weather", "time")]
TOOLS = [{"type": "function", **function} for function in FUNCTIONS]
CHAT_TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]
LIMIT = 1024


class Forecast(pydantic.BaseModel):
    city: str
    degrees: int


@pytest.fixture(scope="module")
async def engine(tmp_path_factory):
    folder = write_checkpoint(tmp_path_factory.mktemp("scripted"))
    args = {"max_model_len": LIMIT}
    async with engine_for("tests.toys.scripted:Scripted", folder, vllm_args=args) as engine:
        yield engine
        await wait_until_idle(engine)


@pytest.fixture(scope="module")
async def http(engine):
    async with client_of(engine) as client:
        yield client


def openai_client(http):
    url, settings = str(http.base_url.join("/v1")), {"_strict_response_validation": True}
    return openai.AsyncOpenAI(base_url=url, api_key="none", max_retries=0, **settings)


@pytest.fixture(scope="module")
def client(http):
    return openai_client(http)


def kinds(events):
    names = [event.type.removeprefix("response.") for event in events]
    return [name for name, before in zip(names, [None, *names], strict=False) if name != before]


async def test_a_response_is_the_chat_reply(client):
    turns = [{"role": "developer", "content": "Be kind."}, {"role": "user", "content": "Hi"}]
    reply = await client.responses.create(
        model="test", instructions="Be brief.", input=turns, store=True, metadata={"a": "b"}
    )
    system = {"role": "system", "content": "Be brief.\n\nBe kind."}
    chat = await client.chat.completions.create(model="test", messages=[system, turns[1]])
    assert (reply.output_text, reply.status, reply.metadata) == (GREETING, "completed", {"a": "b"})
    assert reply.usage.input_tokens == chat.usage.prompt_tokens
    assert reply.usage.output_tokens == chat.usage.completion_tokens


@pytest.mark.slow
async def test_a_stream_of_reasoning_and_calls_and_the_turn_that_follows(client, http):
    question = [{"role": "user", "content": [{"type": "input_text", "text": "Think: weather?"}]}]
    async with client.responses.stream(model="test", input=question, tools=TOOLS) as stream:
        events = [event async for event in stream]
        reply = await stream.get_final_response()
    item = ["output_item.added", "output_item.done"]
    thought = ["content_part.added", "reasoning_text.delta", "reasoning_text.done"]
    call = [item[0], "function_call_arguments.delta", "function_call_arguments.done", item[1]]
    assert kinds(events) == [
        *("created", "in_progress", item[0], *thought, "content_part.done", item[1]),
        *(*call, *call, "completed"),
    ]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    reasoning, *calls = reply.output
    assert reasoning.content[0].text == THOUGHT
    assert [(c.name, c.parsed_arguments) for c in calls] == [
        ("weather", WEATHER),
        ("time", WEATHER),
    ]
    assert 0 < reply.usage.output_tokens_details.reasoning_tokens < reply.usage.output_tokens

    answers = [{"type": "function_call_output", "call_id": c.call_id, "output": "7"} for c in calls]
    history = [*question, *(entry.model_dump() for entry in reply.output), *answers]
    follow_up = await client.responses.create(model="test", input=history, tools=TOOLS)
    assert follow_up.output_text == "It is 7."
    made = [
        {"id": c.call_id, "function": {"name": c.name, "arguments": c.arguments}} for c in calls
    ]
    messages = [
        {"role": "user", "content": "Think: weather?"},
        {"role": "assistant", "reasoning_content": THOUGHT, "tool_calls": made},
        *({"role": "tool", "tool_call_id": c.call_id, "content": "7"} for c in calls),
    ]
    counted = await http.post("/tokenize", json={"messages": messages, "tools": CHAT_TOOLS})
    assert follow_up.usage.input_tokens == counted.json()["count"]


async def test_allowed_tools_leave_out_the_others(client):
    choice = {
        "type": "allowed_tools",
        "mode": "auto",
        "tools": [{"type": "function", "name": "time"}],
    }
    reply = await client.responses.create(model="test", input="Hi", tools=TOOLS, tool_choice=choice)
    assert [call.name for call in reply.output] == ["time"]


async def test_structured_text_streams_with_its_logprobs(client):
    asked = {"model": "test", "input": "Hi", "include": ["message.output_text.logprobs"]}
    async with client.responses.stream(**asked, text_format=Forecast, top_logprobs=2) as stream:
        deltas = [e async for e in stream if e.type == "response.output_text.delta"]
        reply = await stream.get_final_response()
    assert reply.output_parsed == Forecast(**FORECAST)
    assert deltas[-1].snapshot == reply.output_text
    scores = reply.output[0].content[0].logprobs
    assert "".join(score.token for score in scores).startswith(reply.output_text)
    assert {len(score.top_logprobs) for score in scores} == {2}


async def test_a_reply_that_is_cut_is_incomplete_and_ignored_hints_are_named(http):
    asked = {"input": "Hi", "max_output_tokens": 3, "stream": True, "truncation": "auto"}
    reply = await http.post("/v1/responses", json=asked | {"text": {"verbosity": "low"}})
    name, data = reply.text.strip().splitlines()[-2:]
    last = json.loads(data.removeprefix("data: "))["response"]
    assert (name, last["output"][0]["status"]) == ("event: response.incomplete", "incomplete")
    assert last["incomplete_details"] == {"reason": "max_output_tokens"}
    assert reply.headers["x-mstar-ignored"] == "truncation, verbosity"
    assert "x-mstar-ignored" not in (await http.post("/v1/responses", json={"input": "Hi"})).headers


async def test_a_late_failure_is_not_taken_for_a_reply(client, monkeypatch):
    async def chunks(*_):
        yield 0, Chunk("text", b"Hel")
        raise RequestError("a worker died", 503)

    monkeypatch.setattr("mstar.api.openai.completion.generate_choices", chunks)
    with pytest.raises(openai.APIError, match="a worker died"):
        [event async for event in await client.responses.create(model="t", input="Hi", stream=True)]
    with pytest.raises(openai.InternalServerError, match="a worker died"):
        await client.responses.create(model="test", input="Hi")


async def test_state_and_bad_input_are_refused_with_the_cause(http):
    for fields, cause in [
        ({"previous_response_id": "resp_1"}, "send the whole conversation"),
        ({"input": [{"id": "msg_1"}]}, "stores no items"),
        ({"input": [{"type": "function_call_output", "call_id": "a", "output": ""}]}, "no earlier"),
        ({"input": [{"role": "user", "contents": "Hi"}]}, "did you mean 'content'"),
        ({"input": [{"role": "user", "content": "Hi"}] * 9000}, "8192"),
        ({"input": []}, "length >= 1"),
        ({"tools": [{"type": "web_search"}]}, "only 'function'"),
        ({"text": {"format": {"type": "json_schema", "name": "a"}}}, "`schema`"),
        ({"instruction": "Hi"}, "did you mean 'instructions'"),
        ({"n": 2}, "unknown field 'n'"),
    ]:
        reply = await http.post("/v1/responses", json={"input": "Hi", "stream": True} | fields)
        assert (reply.status_code, cause in reply.text) == (400, True), reply.text
    assert "stores no responses" in (await http.get("/v1/responses/resp_1")).text


@pytest.mark.parametrize("stream", [False, True])
async def test_every_route_names_the_context_length(http, stream):
    for text, limit in (("a" * 2 * LIMIT, {}), ("a" * 10**6, {}), ("a", {"max_tokens": LIMIT})):
        for route, body in {
            "responses": {"input": text},
            "completions": {"prompt": text},
            "chat/completions": {"messages": [{"role": "user", "content": text}]},
        }.items():
            reply = await http.post(f"/v1/{route}", json=body | limit | {"stream": stream})
            error = reply.json()["error"]
            assert (reply.status_code, error["code"]) == (400, "context_length_exceeded")
            assert f"This model's maximum context length is {LIMIT} tokens" in error["message"]


async def test_text_of_any_length_goes_to_tokens_and_back(http, engine):
    text = "Grüße<|end|>" * LIMIT
    asked = {"prompt": text, "return_token_strs": True, "add_special_tokens": False}
    found = (await http.post("/tokenize", json=asked)).json()
    expected = engine.model.tokenizer.backend.encode(text, add_special_tokens=False)
    assert (found["tokens"], found["token_strs"]) == (expected.ids, expected.tokens)
    assert found["count"] == len(expected.ids) > found["max_model_len"] == LIMIT
    assert (await http.post("/detokenize", json={"tokens": expected.ids})).json() == {
        "prompt": text
    }
    assert (await http.get("/v1/models/test")).json()["max_model_len"] == LIMIT
    for route, body, cause in [
        ("/tokenize", {}, "either 'prompt' or 'messages'"),
        ("/tokenize", {"prompt": "a", "add_special_token": True}, "did you mean"),
        ("/tokenize", {"prompt": "a" * 2**23}, "characters"),
        ("/tokenize", {"messages": [{"role": "user", "content": "a"}], "tools": [1]}, "tools"),
        ("/detokenize", {"tokens": [10**6]}, "between 0 and"),
    ]:
        assert cause in (await http.post(route, json=body)).json()["error"]["message"]


async def test_add_special_tokens_decides_whether_a_start_token_is_added(http, engine, monkeypatch):
    start = TemplateProcessing("<|end|> $A", special_tokens=[("<|end|>", END_TOKEN)])
    backend = Tokenizer.from_str(engine.model.tokenizer.backend.to_str())
    backend.post_processor = start
    monkeypatch.setattr(engine.model.tokenizer, "backend", backend)
    chat = {"messages": [{"role": "user", "content": "Hi"}]}
    for route, body, default in (
        ("completions", {"prompt": "Hi"}, True),
        ("chat/completions", chat, False),
    ):
        counts = {}
        for special in (None, False, True):
            asked = body | {"add_special_tokens": special}
            counts[special] = (await http.post("/tokenize", json=asked)).json()["count"]
            reply = await http.post(f"/v1/{route}", json=asked | {"max_tokens": 1})
            assert reply.json()["usage"]["prompt_tokens"] == counts[special]
        assert (counts[True], counts[None]) == (counts[False] + 1, counts[default])


@pytest.mark.slow
async def test_pictures_count_as_in_a_chat():
    url = f"data:image/png;base64,{b64(encoded(circle(size=(32, 32))))}"
    chat = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]
    picture = {"type": "input_image", "image_url": url, "detail": "original"}
    async with engine_for("smolvlm", "tiny") as engine, client_of(engine) as http:
        client, asked = openai_client(http), {"model": "test", "temperature": 0}
        expected = await client.chat.completions.create(messages=chat, max_tokens=4, **asked)
        reply = await client.responses.create(
            input=[{"role": "user", "content": [picture]}], max_output_tokens=4, **asked
        )
        counted = (await http.post("/tokenize", json={"messages": chat})).json()["count"]
    assert reply.output_text == expected.choices[0].message.content
    assert reply.usage.input_tokens == counted == expected.usage.prompt_tokens
