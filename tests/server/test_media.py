"""Videos, media URLs and the requests of load generators, through the server."""

import asyncio
import base64
import json
import os
import random

import pytest

from mstar.api.openai.messages import decode_base64
from mstar.errors import BadRequest
from mstar.graph import TranscriptionOptions
from mstar.media import allowance, decode_video
from mstar.media import video as decoder
from mstar.protocol import Media
from tests.server.test_routes import CHAT, text_of
from tests.support.engines import engine_for, wait_until_idle
from tests.support.files import file_server
from tests.support.http import client_of
from tests.support.samples import b64, circle, encoded
from tests.support.videos import endless_video, video

CLIP = video(40, size=(64, 32))
GREEDY = {"max_tokens": 5, "logprobs": True}


@pytest.fixture(scope="module")
async def files():
    async with file_server(CLIP) as server:
        yield server


@pytest.fixture(scope="module")
async def engine(files):
    hosts = [f"127.0.0.1:{files.port}"]
    async with engine_for("smolvlm", "tiny", private_media_hosts=hosts) as engine:
        yield engine
        await wait_until_idle(engine)


@pytest.fixture(scope="module")
async def http(engine):
    async with client_of(engine) as client:
        yield client


def part(kind, source, **rest):
    url = source if isinstance(source, str) else f"data:{kind}/any;base64,{b64(source)}"
    return {"type": f"{kind}_url", f"{kind}_url": {"url": url, **rest}}


def chat(http, *parts, **rest):
    content = [*parts, {"type": "text", "text": "What?"}]
    return http.post(
        CHAT, json={"messages": [{"role": "user", "content": content}]} | GREEDY | rest
    )


def outcome(response):
    reply = response.raise_for_status().json()
    logprobs = [entry["logprob"] for entry in reply["choices"][0]["logprobs"]["content"]]
    return reply["usage"], reply["choices"][0]["message"], logprobs


def approximately(response):
    usage, message, logprobs = outcome(response)
    return usage, message, pytest.approx(logprobs, abs=1e-4)


@pytest.mark.parametrize(
    ("options", "count"), [({}, 4), ({"video_fps": 2}, 8), ({"max_video_frames": 3}, 3)]
)
async def test_a_video_is_its_frames_as_pictures(http, options, count):
    frames = decode_video(Media("video", CLIP), fps=60, max_frames=count).frames
    pictures = [part("image", encoded(frame), detail="low") for frame in frames]
    expected = approximately(await chat(http, *pictures))
    assert outcome(await chat(http, part("video", CLIP), **options)) == expected
    assert outcome(await chat(http, *reversed(pictures))) != expected


async def test_an_upload_and_a_url_give_what_inline_data_does(http, files):
    inline, files.asked = approximately(await chat(http, part("video", CLIP))), []
    by_url = part("video", f"http://127.0.0.1:{files.port}/file")
    assert outcome(await chat(http, by_url)) == inline
    form = {"text": "What?", "model_kwargs": '{"max_output_tokens": 5}'}
    lines = (await http.post("/generate", data=form, files={"files": ("clip", CLIP)})).text
    assert text_of(map(json.loads, lines.splitlines())) == inline[1]["content"]

    assert len((await chat(http, by_url, n=3)).json()["choices"]) == 3
    assert len(files.asked) == 2
    assert "at most 8" in (await chat(http, by_url, n=9)).text


async def test_urls_are_refused_unless_the_operator_allows_them(http, engine, files, monkeypatch):
    async with file_server(CLIP) as other:
        refused = await chat(http, part("video", f"http://127.0.0.1:{other.port}/file"))
    assert (refused.status_code, "not public" in refused.text, other.asked) == (400, True, [])
    monkeypatch.setattr(engine.config, "fetch_media", False)
    refused = await chat(http, part("video", f"http://127.0.0.1:{files.port}/file"))
    assert (refused.status_code, "fetches no URLs" in refused.text) == (400, True)


STREAMED = {"stream": True, "stream_options": {"include_usage": True}}
TURNS = [{"role": role, "content": "Words"} for role in ("system", "user", "assistant", "user")]
PICTURED = [{"type": "text", "text": "Words"}, part("image", encoded(circle(), "JPEG"))]


@pytest.mark.parametrize(
    ("route", "body", "tokens"),
    [
        (CHAT, {"messages": TURNS, "stream": False, "max_completion_tokens": 4}, 4),
        (
            CHAT,
            {"messages": [{"role": "user", "content": PICTURED}], "max_completion_tokens": 4}
            | STREAMED,
            4,
        ),
        ("/v1/completions", {"prompt": ["One", "Two"], "max_tokens": 4} | STREAMED, 8),
    ],
)
async def test_the_requests_that_aiperf_sends(http, route, body, tokens):
    body = body | {"model": "smolvlm", "ignore_eos": True, "min_tokens": 4}
    reply = (await http.post(route, json=body)).raise_for_status().text
    if body["stream"]:
        *_, reply, done = (line.removeprefix("data: ") for line in reply.splitlines() if line)
        assert done == "[DONE]"
    assert json.loads(reply)["usage"]["completion_tokens"] == tokens
    assert "min_tokens is 5" in (await http.post(route, json=body | {"min_tokens": 5})).text


async def test_a_template_without_tools_refuses_them(http):
    refused = await chat(http, tools=[{"type": "function", "function": {"name": "f"}}])
    assert (refused.status_code, "template has no tool calls" in refused.text) == (400, True)


async def test_tokens_and_health_flow_while_long_videos_are_decoded(http, engine, monkeypatch):
    budgets = {}

    def spend(*pixels, **video_pixels):
        budget = allowance.ALLOWANCE.get()
        budgets[id(budget)] = budget
        allowance.spend(*pixels, **video_pixels)

    async def decoding_advances():
        before = decoded()
        while decoded() == before:
            assert not any(upload.done() for upload in uploads)
            await asyncio.sleep(0.01)

    def decoded():
        return sum(budget.video_pixels for budget in list(budgets.values()))

    monkeypatch.setattr(decoder, "spend", spend)
    monkeypatch.setattr(allowance, "MAX_VIDEO_PIXELS", 10**12)
    long = part("video", await asyncio.to_thread(endless_video))
    # More of them than there are threads to prepare requests.
    count = min(16, len(os.sched_getaffinity(0)) + 2) + 1
    uploads = [asyncio.ensure_future(chat(http, long)) for _ in range(count)]
    await decoding_advances()

    body = {"prompt": "Hi", "max_tokens": 20, "ignore_eos": True, "stream": True}
    async with http.stream("POST", "/v1/completions", json=body) as response:
        async for line in response.aiter_lines():
            assert (await http.get("/health")).status_code == 200
            if '"length"' in line:
                break
        else:
            pytest.fail("the stream did not finish")
    await decoding_advances()

    for upload in uploads:
        upload.cancel()
    await wait_until_idle(engine)
    # A short video now gets its turn, so the long ones have stopped.
    assert outcome(await chat(http, part("video", CLIP)))
    assert all(budget.abandoned for budget in budgets.values())


@pytest.mark.parametrize("size", [0, 1, 3 * 2**16, 500_000])
def test_base64_with_line_breaks_is_decoded_across_slices(size):
    data = random.Random(size).randbytes(size)
    assert decode_base64(base64.encodebytes(data), "file") == decode_base64(b64(data), "") == data
    with pytest.raises(BadRequest, match="not valid base64"):
        decode_base64(b64(data) + "A", "file")


async def test_chat_refuses_a_recognisers_timestamps(http, engine, monkeypatch):
    monkeypatch.setattr(engine.model, "options_type", TranscriptionOptions)
    assert "no place for timestamps" in (await chat(http, timestamps="word")).text
