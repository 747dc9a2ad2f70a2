"""What the metrics say of a scripted run over HTTP."""

import asyncio
import gc
import os
import signal
import threading
import time

import httpx
import pytest

from mstar.engine import Telemetry
from tests.support.engines import engine_for, request_for, streaming, wait_until_idle
from tests.support.http import client_of
from tests.support.metrics import Scrape, reported

TIMEOUT = 4


def form(fault="", **fields):
    options = f'{{"fault": "{fault}"}}'
    return {"text": "Hi", "output_modalities": "tensor", "model_kwargs": options} | fields


@pytest.fixture(scope="module")
async def engine():
    async with engine_for(
        "tests.toys.faulty:Faulty",
        "tiny",
        timeout=TIMEOUT,
        telemetry=Telemetry(metrics=True),
        max_concurrent_requests=1,
        max_queued_requests=40,
        warmup_requests=[{"text": "Hi", "output_modalities": ["tensor"]}],
    ) as engine:
        yield engine


@pytest.fixture(scope="module")
async def http(engine):
    async with client_of(engine, api_key="secret", max_body_mb=0.01) as client:
        client.headers["authorization"] = "Bearer secret"
        yield client


@pytest.fixture
def since(engine):
    """How much a series has grown since the test began."""
    before = Scrape.of(engine)
    return lambda name, **labels: Scrape.of(engine)(name, **labels) - before(name, **labels)


async def until(condition, seconds=5):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        await asyncio.sleep(0.01)


@pytest.mark.slow
async def test_a_scripted_run(engine, http):
    start = await reported(engine)
    assert start("requests_total") == start("step_seconds_count") == 0, "warm-ups do not count"

    async def status(path="/generate", **request):
        return (await http.post(path, **request)).status_code

    assert [await status(data=form()) for _ in range(3)] == [200] * 3
    assert await status(data=form("forward")) == await status(data=form("prepare")) == 500
    assert await status(data=form("refusal")) == 400
    assert await status(data=form("endless", streaming="false")) == 504
    async with http.stream("POST", "/generate", data=form("endless", request_id="a")):
        assert await status(data=form(request_id="a")) == 409
    assert await status(data=form(streaming="maybe")) == 400
    assert await status(data=form(), headers={"authorization": "Bearer wrong"}) == 401
    assert await status(data=form(text="x" * 20_000)) == 413
    assert await status("/v1/completions", json={"prompt": "Hi"}) == 404
    assert await status("/nowhere") == 404
    assert (await http.get("/generate")).status_code == 405
    await wait_until_idle(engine)

    response = await http.get("/metrics", headers={"authorization": ""})
    assert response.headers["content-type"].startswith("text/plain; version=0.0.4")
    scrape = Scrape(response.text)
    assert {s.labels["model_name"] for s in scrape.samples} == {"tests.toys.faulty:Faulty"}
    assert scrape.by("requests_total", "outcome", output_modalities="tensor") == {
        "success": 3,
        "error": 3,
        "timeout": 1,
        "abort": 1,
    }
    assert scrape.by("http_refusals_total", "route", "status") == {
        **{f"/generate {status}": 1 for status in (400, 401, 405, 409, 413)},
        "/v1/completions 404": 1,
        "unmatched 404": 1,
    }
    assert scrape("requests_in_flight") == scrape("conductor_requests") == 0
    assert scrape.by("data_worker_preprocess_failures_total", "input_modalities") == {"text": 1}
    assert scrape("data_worker_preprocess_seconds_count") == 7
    stages = [f"request_{stage}" for stage in ("preprocess", "queue", "engine", "delivery")]
    for name in ("e2e_request_latency", "time_to_first_output", "time_to_first_chunk", *stages):
        assert scrape(f"{name}_seconds_count") == 3
    # Each success has two steps that sleep for 0.2 s.
    assert scrape("request_engine_seconds_bucket", le="0.25") == 0
    assert 1.2 < scrape("request_engine_seconds_sum") < scrape("e2e_request_latency_seconds_sum")
    assert sum(scrape(f"{stage}_seconds_sum") for stage in stages) == pytest.approx(
        scrape("e2e_request_latency_seconds_sum"), abs=0.05
    )
    assert scrape("output_bytes_total") == 16 * scrape("output_chunks_total") > 16 * 5


@pytest.mark.parametrize("streamed", ["true", "false"])
async def test_a_disconnect_stops_the_work_within_a_second(engine, http, since, streamed):
    asking = asyncio.ensure_future(http.post("/generate", data=form("endless", streaming=streamed)))
    await until(lambda: since("output_chunks_total"))
    asking.cancel()
    steps = (await wait_until_idle(engine, seconds=1)).workers[0].steps
    await asyncio.sleep(0.1)
    assert (await engine.stats()).workers[0].steps == steps
    assert since("requests_total", outcome="abort") == since("requests_total") == 1


async def test_waiting_requests_show_and_a_full_queue_is_a_refusal(engine, http, since):
    async with streaming(engine, "Hi", fault="endless"):
        queued = [await engine.submit(request_for("Hi")) for _ in range(40)]
        assert (await http.post("/generate", data=form())).status_code == 503
        scrape = await reported(engine)
        assert scrape.by("component_in_flight", "component") == {"second": 1}
        assert scrape.by("conductor_requests", "state") == {"waiting": 40, "running": 1}
        assert scrape("requests_in_flight") == 41
        for call in queued[1:]:
            call.abort()
    assert [chunk.finish_reason async for chunk in queued[0].chunks()] == ["stop"]
    assert since("request_queue_seconds_sum") > 0.1
    assert since("http_refusals_total", status="503") == 1
    assert since("requests_total", outcome="abort") == 40


async def test_a_reply_that_is_dropped_unread_is_an_abort(engine, since):
    call = await engine.submit(request_for("Hi"))
    await wait_until_idle(engine)
    assert since("requests_in_flight") == 1
    del call
    gc.collect()
    await until(lambda: since("requests_total", outcome="abort") == 1)
    assert since("requests_in_flight") == 0


async def test_the_preprocessing_queue_counts_those_not_taken_up(engine, since, monkeypatch):
    entered, resume, prepare = [], threading.Event(), engine.model.prepare

    def stuck(*arguments):
        entered.append(None)
        resume.wait(10)
        return prepare(*arguments)

    monkeypatch.setattr(engine.model, "prepare", stuck)
    submitting = [asyncio.ensure_future(engine.submit(request_for("Hi"))) for _ in range(20)]
    await until(lambda: entered and since("data_worker_queue_depth") == 20 - len(entered) > 0)
    for task in submitting:
        task.cancel()
    await asyncio.wait(submitting)
    resume.set()
    assert since("data_worker_queue_depth") == since("data_worker_preprocess_failures_total") == 0
    assert since("requests_total", outcome="abort") == 20


async def test_a_frozen_worker_shows_in_the_status_age(engine):
    os.kill(engine.worker_pids[0], signal.SIGSTOP)
    try:
        await until(lambda: Scrape.of(engine)("conductor_status_age_seconds") > 1.5)
    finally:
        os.kill(engine.worker_pids[0], signal.SIGCONT)
    await until(lambda: Scrape.of(engine)("conductor_status_age_seconds") < 1)


async def test_metrics_are_off_unless_asked_for():
    unstarted = engine_for("llama", "tiny")
    async with client_of(unstarted) as http:
        with pytest.raises(httpx.HTTPStatusError, match="404"):
            (await http.get("/metrics")).raise_for_status()
