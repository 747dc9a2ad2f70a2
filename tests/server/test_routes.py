import asyncio
import base64
import collections
import gc
import json
import time

import httpx
import msgspec
import openai
import pytest

from mstar.protocol import Chunk
from tests.support.engines import engine_for, request_for, wait_until_idle
from tests.support.http import client_of
from tests.support.samples import circle, encoded, picture_question

KEY = {"Authorization": "Bearer secret"}
PICTURE = encoded(circle(size=(64, 48)))
HELLO = [{"role": "user", "content": "Hello"}]
CHAT = "/v1/chat/completions"


@pytest.fixture(scope="module")
async def engine():
    async with engine_for("smolvlm", "tiny") as engine:
        yield engine
        await wait_until_idle(engine)


@pytest.fixture(scope="module")
async def http(engine):
    async with client_of(engine, api_key="secret", max_body_mb=1) as client:
        client.headers.update(KEY)
        yield client


@pytest.fixture(scope="module")
def client(http):
    url = str(http.base_url.join("/v1"))
    return openai.AsyncOpenAI(base_url=url, api_key="secret", max_retries=0)


def text_of(entries):
    return "".join(base64.b64decode(entry["data"]).decode() for entry in entries)


async def test_health_is_open_and_everything_else_needs_the_key(http, client):
    wrong = {"Authorization": "Bearer secre"}
    assert (await http.get("/health", headers=wrong)).json() == {"status": "healthy"}
    assert (await http.get("/v1/models", headers=wrong)).status_code == 401
    assert [model.id async for model in client.models.list()] == ["test"]


async def test_chat_streams_what_it_gives_whole(client):
    asked = {"model": "test", "messages": picture_question(PICTURE, "What?"), "max_tokens": 9}
    asked |= {"temperature": 1.0, "seed": 3, "logprobs": True, "top_logprobs": 2}
    whole = await client.chat.completions.create(**asked)
    events = await client.chat.completions.create(
        **asked, stream=True, stream_options={"include_usage": True}
    )
    *chunks, last = [event async for event in events]
    [choice], parts = whole.choices, [chunk.choices[0] for chunk in chunks]
    assert "".join(part.delta.content for part in parts) == choice.message.content != ""
    assert [
        e for part in parts if part.logprobs for e in part.logprobs.content
    ] == choice.logprobs.content
    assert [len(entry.top_logprobs) for entry in choice.logprobs.content] == [2] * 9
    assert (parts[0].delta.role, parts[-1].finish_reason) == ("assistant", "length")
    assert (last.usage, whole.usage.completion_tokens) == (whole.usage, 9)

    follow_up = [*HELLO, choice.message.model_dump(), *HELLO]
    assert await client.chat.completions.create(model="test", messages=follow_up, max_tokens=1, n=1)


async def test_completions_take_text_or_token_ids(client, engine):
    ids = engine.model.tokenizer.encode("Once")
    text, tokens = [
        await client.completions.create(model="test", prompt=prompt, max_tokens=5, logprobs=1)
        for prompt in ("Once", ids)
    ]
    assert text.choices == tokens.choices
    assert (text.usage.prompt_tokens, len(text.choices[0].logprobs.tokens)) == (4, 5)


async def test_generate_agrees_with_chat_streamed_and_whole(http, client):
    chat = await client.chat.completions.create(
        model="test", messages=picture_question(PICTURE, "What?"), max_tokens=9
    )
    form = {"text": "What?", "model_kwargs": '{"max_output_tokens": 9}', "request_id": "mine"}

    async def generate(**extra):
        return await http.post("/generate", data=form | extra, files={"files": ("x.wav", PICTURE)})

    streamed = await generate()
    assert streamed.headers["content-type"] == "application/x-ndjson"
    lines = [json.loads(line) for line in streamed.text.splitlines()]
    whole = (await generate(streaming="false", input_modalities="image, text")).json()
    assert text_of(lines) == text_of(whole["outputs"]["text"]) == chat.choices[0].message.content
    assert whole["request_id"] == "mine"
    assert lines[-1]["metadata"] == {"finish_reason": "length", "usage": chat.usage.to_dict()}
    reordered = (await generate(streaming="false", input_modalities="text,image")).json()
    assert text_of(reordered["outputs"]["text"]) != text_of(lines)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": 10**30}, "exceed the limit of 4096"),
        ({"temperature": -1}, "temperature"),
        ({"top_p": "high"}, "top_p"),
        ({"temprature": 1}, "did you mean 'temperature'"),
        ({"max_tokens": 2, "max_output_tokens": 5}, "disagree"),
        ({"stop_token_ids": [2**70]}, "stop_token_ids"),
        ({"messages": HELLO * 9000}, "8192 messages"),
        ({"best_of": 2}, "'best_of'"),
        ({"top_logprobs": 2}, "needs 'logprobs'"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user", "content": ""}]}, "empty"),
        ({"messages": [{"role": "user", "content": "a" * 900_000}]}, "cannot fit in 4096"),
        ({"messages": [{"role": "user", "content": [{"type": "smell"}]}]}, "smell"),
        ({"messages": picture_question(b"junk", "?")}, "the image is not one of"),
        ({"messages": picture_question(PICTURE, "?", url="data:image/png;base64,é")}, "base64"),
        ({"messages": picture_question(PICTURE, "?", url="file:///a.png")}, "data: URL"),
        ({"messages": picture_question(PICTURE, "?", detail="huge")}, "detail"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_bad_chat_requests_get_a_400_with_the_cause(http, change, cause, stream):
    response = await http.post(CHAT, json={"messages": HELLO, "stream": stream} | change)
    assert response.status_code == 400
    assert cause in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("route", "sent", "status", "cause"),
    [
        (CHAT, {"content": b"{"}, 400, "not valid JSON"),
        (CHAT, {"content": b"[" * 100_000}, 400, "not valid JSON"),
        (CHAT, {"json": []}, 400, "JSON object"),
        (CHAT, {"content": b" " * 2**21}, 413, "MSTAR_MAX_BODY_MB"),
        ("/v1/completions", {"json": {"prompt": [5, 512]}}, 400, "between 0 and 511"),
        ("/v1/audio/transcriptions", {"files": {"file": b""}}, 404, "does not do transcription"),
        (
            "/generate",
            {"content": b"--b\r\n", "headers": {"content-type": "multipart/form-data; boundary=b"}},
            400,
            "cut short",
        ),
        ("/generate", {"json": {"text": "Hi"}}, 400, "multipart"),
        ("/generate", {"data": {"txt": "Hi"}}, 400, "did you mean 'text'"),
        ("/generate", {"data": {"text": "Hi", "model_kwargs": '{"topk": 1}'}}, 400, "'top_k'"),
        ("/generate", {"data": {"text": "Hi", "model_kwargs": "[]"}}, 400, "JSON object"),
        (
            "/generate",
            {"data": {"text": "Hi", "output_modalities": "audio"}},
            400,
            "gives no 'audio'",
        ),
        ("/generate", {"data": {"text": "Hi", "input_modalities": "image"}}, 400, "one entry per"),
        ("/generate", {"data": {"text": "Hi", "request_id": "a b"}}, 400, "request_id"),
        ("/generate", {"files": {"files": ("a.txt", b"words")}}, 400, "'a.txt' is not a picture"),
        ("/generate", {"files": {"file": PICTURE}}, 400, "uploads go in 'files'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_other_bad_requests(http, route, sent, status, cause):
    response = await http.post(route, **sent)
    assert (response.status_code, cause in response.text) == (status, True), response.text


async def test_a_corrupt_file_fails_alone(http):
    def ask(data):
        return http.post(CHAT, json={"messages": picture_question(data, "What?"), "max_tokens": 40})

    alone = (await ask(PICTURE)).json()["choices"]
    responses = await asyncio.gather(*map(ask, [PICTURE] * 3 + [PICTURE[:150]] + [PICTURE] * 4))
    corrupt = responses.pop(3)
    assert (corrupt.status_code, "corrupt" in corrupt.text) == (400, True)
    assert [response.json()["choices"] for response in responses] == [alone] * 7


@pytest.mark.parametrize("stream", [False, True])
async def test_a_disconnect_frees_the_pages(http, engine, stream):
    before = (await wait_until_idle(engine)).workers[0].steps
    async with httpx.AsyncClient(base_url=http.base_url, headers=KEY) as leaver:
        body = {"messages": HELLO, "ignore_eos": True, "stream": stream}
        asking = asyncio.create_task(leaver.post(CHAT, json=body))
        while not (await engine.stats()).workers[0].pages_used["kv_cache"]:
            assert not asking.done()
        asking.cancel()
    # Left to run, the request would take over 4,000 steps.
    assert (await wait_until_idle(engine, seconds=1)).workers[0].steps - before < 2000


async def test_a_failure_after_the_start_is_the_last_line(http, engine):
    form = {"text": "Hi", "model_kwargs": '{"ignore_eos": true}', "request_id": "doomed"}
    async with http.stream("POST", "/generate", data=form) as response:
        assert (await http.post("/generate", data=form)).status_code == 409
        engine.abort("doomed")
        last = json.loads((await response.aread()).splitlines()[-1])
    assert (last["modality"], last["metadata"]) == ("error", {"status": 499})


async def test_raw_utf8_in_a_form_is_read_as_utf8(http):
    async def prompt_tokens(text):
        body = f'text={text}&model_kwargs={{"max_output_tokens":1}}'.encode()
        kind = {"content-type": "application/x-www-form-urlencoded"}
        lines = (await http.post("/generate", content=body, headers=kind)).text.splitlines()
        return json.loads(lines[-1])["metadata"]["usage"]["prompt_tokens"]

    assert await prompt_tokens("é") == await prompt_tokens("%C3%A9") == await prompt_tokens("ab")


async def test_a_browsers_preflight_needs_no_key(http):
    asking = {
        "origin": "http://page.test",
        "access-control-request-method": "POST",
        "authorization": "",
    }
    response = await http.options(
        CHAT, headers=asking | {"access-control-request-headers": "authorization"}
    )
    assert (response.status_code, response.headers["access-control-allow-origin"]) == (200, "*")


@pytest.mark.parametrize("stream", [False, True])
async def test_many_logprobs_do_not_hold_up_the_event_loop(http, stream):
    """By the thread's own time, which a busy machine does not stretch."""
    longest = 0

    async def watch():
        nonlocal longest
        while True:
            before = time.thread_time()
            await asyncio.sleep(0.001)
            longest = max(longest, time.thread_time() - before)

    asked = {"messages": HELLO, "n": 128, "max_tokens": 70, "ignore_eos": True, "stream": stream}
    watching = asyncio.create_task(watch())
    # The server freezes what it has at start-up too.
    gc.freeze()
    try:
        reply = await http.post(CHAT, json=asked | {"logprobs": True, "top_logprobs": 20})
    finally:
        gc.unfreeze()
        watching.cancel()
    assert longest < 0.2
    events = [line[6:] for line in reply.content.split(b"\n\n")[:-2]] if stream else [reply.content]
    counts = collections.Counter()
    for event in events:
        for choice in msgspec.json.decode(event)["choices"]:
            entries = (choice["logprobs"] or {"content": []})["content"]
            counts[choice["index"]] += sum(len(entry["top_logprobs"]) for entry in entries)
    assert counts == dict.fromkeys(range(128), 70 * 20)


async def test_text_that_piled_up_comes_in_bounded_chunks_and_whole(engine):
    asked = {"max_output_tokens": 150, "ignore_eos": True, "logprobs": 20}
    call = await engine.submit(request_for("Hi", **asked))
    await wait_until_idle(engine, 60)
    chunks = [chunk async for chunk in call.chunks()]
    assert [len(chunk.token_ids) for chunk in chunks] == [49, 49, 49, 3]
    whole = Chunk.join_text(chunks)
    assert whole.text == engine.model.tokenizer.decode(whole.token_ids)
