"""BAGEL on one worker, against the reference and through the standalone routes."""

import asyncio
import base64
import io
import json

import numpy as np
import openai
import pytest
from PIL import Image

from mstar.errors import BadRequest
from mstar.protocol import Media
from tests.model.bagel.cases import (
    CASES,
    SEED,
    SMALL,
    STEPS,
    TALL,
    TOKENS,
    WIDE,
    Case,
    Outcome,
    ask,
    assert_same,
    expect,
    shipped,
    speckled,
)
from tests.model.bagel.checkpoint import CLOSE_TEXT
from tests.support.engines import DEVICES, chunks_of, reply_to, wait_until_idle
from tests.support.http import client_of
from tests.support.samples import b64, encoded, picture_question

PICTURE = Media("image", encoded(TALL))
FIXED = {"seed": SEED, "num_timesteps": STEPS}


@pytest.fixture(scope="module", params=DEVICES)
async def engine(request, folder, reference):
    config = {
        "model_kwargs": {"pictures_per_step": 4},
        "resources": {"vit_attn": {"max_segments_per_request": 3}},
    }
    async with shipped("bagel_single_gpu", folder, request.param, **config) as engine:
        yield engine
        await wait_until_idle(engine)


@pytest.fixture(scope="module")
async def http(engine):
    async with client_of(engine) as client:
        yield client


@pytest.fixture(scope="module")
def client(http):
    url = str(http.base_url.join("/v1"))
    return openai.AsyncOpenAI(
        base_url=url, api_key="none", max_retries=0, _strict_response_validation=True
    )


async def worker_of(engine):
    return (await wait_until_idle(engine)).workers[0]


@pytest.mark.parametrize("name", CASES)
async def test_a_request_alone_matches_the_reference(engine, expected, name):
    assert_same(await ask(engine, CASES[name], prefix_cache=False), expected[name])


async def test_requests_of_all_kinds_together_match_the_reference(engine, expected):
    outcomes = await asyncio.gather(*(ask(engine, case) for case in CASES.values()))
    for name, outcome in zip(CASES, outcomes, strict=True):
        assert_same(outcome, expected[name], name)
    assert (await worker_of(engine)).largest_batch["LLM"] > 1


def test_the_cases_have_plans_that_end_by_themselves_and_by_the_limit(expected):
    assert len(expected["planned"].tokens) < TOKENS == len(expected["planned at length"].tokens)


async def test_a_picture_and_what_follows_it_are_reused(engine, reference):
    async def hits(*parts, outputs=("text",)):
        case = Case(list(parts), outputs, SMALL if "image" in outputs else {})
        before = (await worker_of(engine)).counters.get("prefix_hit_tokens", 0)
        assert_same(await ask(engine, case), expect(reference, case))
        return (await worker_of(engine)).counters["prefix_hit_tokens"] - before

    # As patches and as latents it is 36 tokens between two markers. A page holds 16.
    square, lead = speckled(3, 96, 96), "Nine here"
    assert await hits(lead, square, "Tell me about this picture") == 0
    assert await hits(lead, square, "Tell me about this pie") == (48 - 11) + (64 - 49)
    # Its first page differs in no token, yet what is cached there depends on the whole picture.
    assert await hits("Fifteen here.", square) == 0
    assert await hits("Fifteen here.", speckled(4, 96, 96)) == 0
    assert await hits(square, "Redder", outputs=("image",)) == 0
    assert await hits(square, "Bluer", outputs=("image",)) == 32 + (64 - 38)


async def test_the_seed_decides_the_picture(engine, expected):
    other = await ask(engine, CASES["unguided"], seed=SEED + 1)
    assert np.abs(other.pixels.astype(int) - expected["unguided"].pixels).mean() > 20


async def test_pictures_are_resized_and_counted(engine):
    async def prompt_tokens(size, detail="auto"):
        picture = Media("image", encoded(speckled(5, *size)), detail=detail)
        return (await reply_to(engine, picture, max_output_tokens=1)).usage.prompt_tokens - 3

    sizes = [(1, 1), (500, 500), (3000, 2), (200, 100)]
    assert [await prompt_tokens(size) for size in sizes] == [3 * 3, 6 * 6, 6 * 1, 6 * 3]
    assert await prompt_tokens((500, 500), "low") == 3 * 3


@pytest.mark.parametrize(
    ("parts", "outputs", "options", "cause"),
    [
        ([], ["image"], {}, "empty"),
        (["Hi"], ["image"], {"width": 40}, "multiples of 16 up to 96, not 40 x 96"),
        (["Hi"], ["image"], {"height": 112}, "multiples of 16"),
        (["Hi"], ["image"], {"height": 0}, "multiples of 16"),
        (["Hi"], ["image"], {"num_timesteps": 1}, "num_timesteps"),
        (["Hi"], ["image"], {"cfg_interval": [0.9, 0.1]}, "low, high"),
        (["Hi"], ["image"], {"cfg_text_scale": float("nan")}, "cfg_text_scale"),
        (["Hi"], ["image"], {"cfg_text_scale": 1, "cfg_img_scale": 2}, "needs a cfg_text_scale"),
        (["Hi"], ["image"], {"temperature": 1}, "'temperature' is for text"),
        (["Hi"], ["image"], {"think_mode": True, "stop": "."}, "'stop' cannot"),
        (["Hi"], ["image"], {"think_mode": True, "max_output_tokens": 900}, "the plan"),
        (["Hi"], ["text", "image"], {"think_mode": False}, "needs think_mode"),
        (["Hi"], ["text"], {"width": 32}, "'width' is for image output"),
        (["x" * 1000], ["image"], {}, r"picture to make \(38\)"),
        ([PICTURE], ["text"], {"raw": "<|image_pad|>" * 2}, "2 .* marks for 1 files"),
        ([PICTURE] * 4, ["text"], {}, "max_segments_per_request"),
        ([Media("image", b"junk")], ["image"], {}, "is not one of"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_bad_requests_are_refused_with_the_cause(engine, parts, outputs, options, cause):
    with pytest.raises(BadRequest, match=cause):
        await chunks_of(engine, *parts, outputs=outputs, **options)


async def test_chat_takes_pictures_and_ignores_roles(client, expected):
    chat = client.chat.completions
    messages = picture_question(encoded(WIDE), "What is this?")
    apart = [
        {"role": role, "content": [part]}
        for role, part in zip(("user", "system"), messages[0]["content"], strict=True)
    ]
    for asked in (messages, apart):
        reply = await chat.create(model="bagel", messages=asked, max_tokens=TOKENS, logprobs=True)
        scores = [entry.logprob for entry in reply.choices[0].logprobs.content]
        np.testing.assert_allclose(scores, expected["question"].logprobs, atol=1e-3)


async def test_a_reply_can_follow_a_schema(engine):
    schema = {"enum": ["yes", "no"]}
    shape = {"type": "json_schema", "json_schema": {"schema": schema}}
    reply = await reply_to(engine, PICTURE, "Round?", response_format=shape)
    assert (json.loads(reply.text) in schema["enum"], reply.stop_token) == (True, CLOSE_TEXT)


def pictures_of(reply):
    return [Image.open(io.BytesIO(base64.b64decode(entry.b64_json))) for entry in reply.data]


def assert_shows(reply, expected):
    assert_same(Outcome([], [], np.array(pictures_of(reply)[0])), expected)


async def test_generations_follow_size_count_and_seed(client, expected):
    asked = {"model": "any", "prompt": "A red cube", "size": "48x32"}
    options = FIXED | {"cfg_text_scale": 1}
    pair = await client.images.generate(**asked, n=2, extra_body=options)
    assert_shows(pair, expected["unguided"])
    again = await client.images.generate(**asked, extra_body=options | {"seed": SEED + 1})
    assert_shows(again, Outcome([], [], np.array(pictures_of(pair)[1])))


@pytest.mark.parametrize("kind", ["jpeg", "webp"])
async def test_other_formats_follow_their_compression(client, kind):
    asked = {"prompt": "Hi", "size": "32x32", "output_format": kind}
    options = FIXED | {"num_timesteps": 2}
    fine, coarse = [
        await client.images.generate(**asked, output_compression=level, extra_body=options)
        for level in (100, 10)
    ]
    assert (pictures_of(fine)[0].format.lower(), fine.output_format) == (kind, kind)
    assert len(coarse.data[0].b64_json) < len(fine.data[0].b64_json)


async def test_edits_take_uploads_and_urls(client, reference, expected):
    upload = ("tall.png", encoded(TALL), "image/png")
    url = f"data:image/png;base64,{b64(encoded(TALL))}"
    for source in ({"image": upload}, {"images": [{"image_url": url}]}):
        reply = await client.images.edit(**source, prompt="Make it blue", extra_body=FIXED)
        assert_shows(reply, expected["edit"])
    options = {"cfg_interval": [0.5, 1.0], "cfg_renorm_type": "channel", "think_mode": False}
    files = [("wide.png", encoded(WIDE)), upload]
    reply = await client.images.edit(
        image=files, prompt="42", size="48x32", n=1, user="7", extra_body=FIXED | options
    )
    assert_shows(reply, expect(reference, Case([WIDE, TALL, "42"], options=SMALL | options)))


@pytest.mark.parametrize(
    ("route", "fields", "cause"),
    [
        ("generate", {"prompt": ""}, "prompt"),
        ("generate", {"size": "1536x1024"}, "multiples of 16 up to 96"),
        ("generate", {"size": "big"}, "WIDTHxHEIGHT"),
        ("generate", {"size": "32x32", "extra_body": {"width": 48}}, "size and width disagree"),
        ("generate", {"n": 11}, "10 at most"),
        ("generate", {"stream": True}, "streamed"),
        ("generate", {"partial_images": 2}, "partial_images"),
        ("generate", {"response_format": "url"}, "response_format"),
        ("generate", {"background": "transparent"}, "background"),
        ("generate", {"output_compression": 50}, "output_compression"),
        ("generate", {"extra_body": {"cfg_scale": 2}}, "did you mean 'cfg_"),
        ("edit", {"image": encoded(TALL), "mask": encoded(TALL)}, "'mask'"),
        ("edit", {"image": encoded(TALL), "n": "two"}, "n: Expected"),
        ("edit", {"image": ("a.png", b"junk")}, "'a.png' is not one of"),
        ("edit", {"images": [{"file_id": "file-1"}]}, "file_id"),
        ("edit", {"images": []}, "images"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_the_routes_refuse_what_they_cannot_honour(client, route, fields, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        await getattr(client.images, route)(**{"prompt": "Hi"} | fields)


async def test_malformed_bodies_get_a_400(http):
    for route, body in [
        ("generations", {"json": []}),
        ("edits", {"json": "Hi"}),
        ("edits", {"data": {"prompt": "Hi"}}),
        ("edits", {"content": b"Hi"}),
    ]:
        assert (await http.post(f"/v1/images/{route}", **body)).status_code == 400


async def test_a_model_that_makes_no_pictures_answers_404(engine, http, monkeypatch):
    monkeypatch.setattr(engine.model, "output_modalities", ("text",))
    for route in ("generations", "edits"):
        assert (await http.post(f"/v1/images/{route}", json={"prompt": "Hi"})).status_code == 404


async def test_a_client_that_leaves_stops_its_pictures(engine, http):
    before = (await worker_of(engine)).steps
    body = {"prompt": "Hi", "n": 10, "num_timesteps": 250}
    asking = asyncio.create_task(http.post("/v1/images/generations", json=body))
    while (await engine.stats()).workers[0].steps < before + 5:
        assert not asking.done()
    asking.cancel()
    # Four of the ten take a step at a time.
    assert (await wait_until_idle(engine, 30)).workers[0].steps < before + 600
