import asyncio
import itertools
import time

import pytest

from mstar.cli.welcome import welcome
from mstar.engine.stats_collector import StatsCollector
from mstar.registry import find_family
from mstar.server.playground.description import panels_of
from mstar.server.timelines import KEPT
from mstar.worker.step_metrics import add_span
from tests.support.engines import engine_for
from tests.support.http import client_of

ASKING = {"X-Mstar-Timeline": "true"}
# Each step of the toy's speech sleeps this long.
STEP_MS = 10


@pytest.fixture(scope="module")
async def engine():
    async with engine_for("tests.toys.studio:Studio", "tiny") as engine:
        yield engine


@pytest.fixture(scope="module")
async def client(engine):
    async with client_of(engine) as client:
        yield client


def speak(client, steps, headers=None):
    body = {"input": "Hi", "response_format": "pcm", "max_output_tokens": steps}
    return client.post("/v1/audio/speech", json=body, headers=headers)


def timeline_of(client, response):
    return client.get(f"/timelines/{response.headers['x-mstar-timeline']}")


async def test_a_timeline_has_the_real_times_of_a_requests_steps(client):
    began = time.perf_counter()
    response = await speak(client, 8, ASKING)
    [request] = (await timeline_of(client, response)).json()["requests"]
    elapsed = (time.perf_counter() - began) * 1e3
    [walk] = request["walks"]
    assert (walk["node"], walk["walk"], walk["rank"], walk["steps"]) == ("node", "hum", 0, 8)
    assert 8 * STEP_MS < walk["busy"] < elapsed
    assert [end - start >= STEP_MS for start, end in walk["spans"]] == [True] * 8
    moments = [request[name] for name in ("submitted", "prepared", "dispatched")]
    moments += [walk["spans"][0][0], request["first_output"], request["finished"], elapsed]
    assert moments == sorted(moments)


async def test_only_the_request_that_asks_is_timed(client, monkeypatch):
    timed, on_released = [], StatsCollector.on_released

    def note(collector, run, acks):
        timed.append(bool(acks[0].timings))
        on_released(collector, run, acks)

    monkeypatch.setattr(StatsCollector, "on_released", note)
    asking, other = await asyncio.gather(speak(client, 20, ASKING), speak(client, 10))
    await timeline_of(client, asking)
    assert "x-mstar-timeline" not in other.headers
    assert sorted(timed) == [False, True]


async def test_several_choices_and_a_refusal_have_timelines(client):
    made = await client.post("/v1/images/generations", json={"prompt": "a", "n": 2}, headers=ASKING)
    requests = (await timeline_of(client, made)).json()["requests"]
    assert [request["walks"][0]["walk"] for request in requests] == ["paint", "paint"]
    body = {"prompt": "a", "fail_with": 400}
    refused = await client.post("/v1/images/generations", json=body, headers=ASKING)
    [request] = (await timeline_of(client, refused)).json()["requests"]
    assert (request["outcome"], request["prepared"], request["walks"]) == ("error", None, [])


async def test_old_timelines_go_and_a_bad_header_is_refused(client):
    first, second, *_ = [await client.get("/health", headers=ASKING) for _ in range(KEPT + 1)]
    assert (await timeline_of(client, first)).status_code == 404
    assert (await timeline_of(client, second)).json() == {"requests": []}
    refused = await speak(client, 1, {"X-Mstar-Timeline": "please"})
    assert (refused.status_code, "'true' or 'false'" in refused.text) == (400, True)


def test_a_long_requests_spans_stay_few_and_keep_its_pauses():
    spans = []
    for step in range(10_000):
        start = step + 500 * (step >= 3000)
        add_span(spans, start, start + 0.5)
    assert len(spans) <= 256
    assert (spans[0][0], spans[-1][1]) == (0, 10_499.5)
    assert (2999.5, 3500) in [(a[1], b[0]) for a, b in itertools.pairwise(spans)]


async def test_only_the_pages_own_files_are_open_without_the_key(engine):
    async with client_of(engine, api_key="secret") as client:
        page = await client.get("/", follow_redirects=True)
        assert (page.status_code, page.url.path) == (200, "/playground/")
        directives = page.headers["content-security-policy"].split("; ")
        assert "default-src 'none'" in directives
        sources = {source for directive in directives for source in directive.split()[1:]}
        assert sources == {"'none'", "'self'", "blob:", "'script'"}
        for path in ("/playground/model", "/playground/%2e%2e/files.py", "/timelines/a"):
            assert (await client.get(path)).status_code == 401


@pytest.mark.parametrize(
    ("family", "panels"),
    [
        ("llama", "chat complete"),
        ("whisper", "transcribe"),
        ("kokoro", "speak"),
        ("bagel", "chat draw"),
        ("qwen3_omni", "chat speak complete"),
        ("nemotron_duplex", "chat"),
        ("pi05", "run"),
        ("vjepa2", "run"),
    ],
)
def test_a_family_gets_the_panels_that_it_can_answer(family, panels):
    assert panels_of(find_family(family)) == panels.split()


def test_start_up_names_the_playground_only_where_there_is_one():
    family, address = find_family("llama"), ("0.0.0.0", 8000, False)
    assert "http://localhost:8000/playground/" in welcome(family, "a", "standalone", *address)
    assert "playground" not in welcome(family, "a", "triton", *address)
