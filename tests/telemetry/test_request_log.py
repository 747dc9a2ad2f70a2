"""The line and the spans of requests that are unusual, or go wrong."""

import asyncio
import json
import logging
import socket
import time
from unittest import mock

import pytest
from websockets.asyncio.client import connect
from websockets.exceptions import InvalidStatus

from mstar.errors import RequestError
from mstar.telemetry import spans
from tests.support.engines import engine_for, reply_to
from tests.support.http import client_of
from tests.support.spans import TRACE, TRACEPARENT, collecting

SECRET = "xyzzy"
ASKED = {"prompt": SECRET, "max_tokens": 3, "ignore_eos": True}
KEY = {"authorization": "Bearer key"}


@pytest.fixture(scope="module")
def collector():
    with collecting() as collector:
        yield collector


@pytest.fixture(scope="module")
async def engine(collector):
    variables = collector.variables | {"OTEL_BSP_SCHEDULE_DELAY": "20", "OTEL_SERVICE_NAME": "x"}
    engine = engine_for("llama", "tiny", warmup_requests=[{"text": "Hi", "max_output_tokens": 2}])
    with mock.patch.dict("os.environ", variables):
        await engine.start()
    yield engine
    await engine.close()


@pytest.fixture(scope="module")
async def http(engine):
    async with client_of(engine, api_key="key") as client:
        client.headers.update(KEY)
        yield client


async def until(condition):
    async with asyncio.timeout(20):
        while not (result := condition()):  # noqa: ASYNC110
            await asyncio.sleep(0.01)
    return result


@pytest.fixture
def logged(caplog):
    """Waits for that many lines, and gives their fields."""
    caplog.set_level(logging.INFO, "mstar")

    def lines():
        return [record.fields for record in caplog.records if record.name == "mstar.requests"]

    async def wait(count):
        await until(lambda: len(lines()) >= count)
        assert (len(lines()), SECRET in caplog.text) == (count, False)
        return lines()

    return wait


async def spans_of(collector, request_id):
    """The root ends last."""
    await until(lambda: "mstar.request" in [span.name for span in collector.of(request_id)])
    return collector.of(request_id)


@pytest.mark.slow
async def test_several_choices_are_one_line_and_one_trace(http, logged, collector):
    await http.get("/health")
    await http.get("/v1/models")
    reply = await http.post("/v1/completions", json=ASKED | {"n": 3, "stream": True})
    [line] = await logged(1)
    name = reply.headers["x-request-id"]
    assert (line["request_id"], f'"cmpl-{name}"' in reply.text) == (name, True)
    assert (line["route"], line["status"], line["choices"]) == ("/v1/completions", 200, 3)
    assert (line["completion_tokens"], line["input_bytes"]) == (9, 3 * len(SECRET))
    assert 0 < line["first_output_ms"] < line["total_ms"]
    found = await spans_of(collector, name)
    decodes = [span.attributes["mstar.choice"] for span in found if span.name == "LLM.decode"]
    assert (decodes, len({span.trace for span in found}), found[0].service) == ([0, 1, 2], 1, "x")


async def test_no_id_fails_a_request_or_forges_a_line(http, logged, caplog):
    taken = {
        b"same": "same",
        b"same, proxy": "same",
        b"Root=1-5/a+b;c": "Root=1-5/a+b;c",
        b'a" outcome=error\tb\x85\xff': 'a"_outcome=error_b__',
        b"x" * 5000: "x" * 128,
    }
    sent = [[(b"x-request-id", given), (b"x-request-id", b"later")] for given in taken]
    replies = await asyncio.gather(
        *(http.post("/v1/completions", json=ASKED, headers=headers) for headers in sent)
    )
    assert [reply.status_code for reply in replies] == [200] * len(taken)
    assert [reply.headers["x-request-id"] for reply in replies] == list(taken.values())
    assert sorted(line["request_id"] for line in await logged(5)) == sorted(taken.values())
    assert r'request_id="a\"_outcome=error_b__" route=' in caplog.text


async def test_an_id_in_the_body_is_logged_beside_the_headers(http, logged):
    form = {"text": "Hi", "streaming": "false", "model_kwargs": '{"max_tokens": 2}'}
    plain = await http.post("/generate", data=form)
    assert plain.json()["request_id"] == plain.headers["x-request-id"]
    both = await http.post(
        "/generate", data=form | {"request_id": "b"}, headers={"x-request-id": "h"}
    )
    assert (both.json()["request_id"], both.headers["x-request-id"]) == ("b", "h")
    line = (await logged(2))[1]
    assert (line["request_id"], line["x_request_id"]) == ("b", "h")


async def test_failures_are_logged_without_their_messages(http, logged, engine, collector):
    replies = [
        await http.post("/v1/completions", json=ASKED | {SECRET: 1}),
        await http.post("/v1/completions", json=ASKED, headers={"authorization": ""}),
        await http.post(f"/{SECRET}"),
        await http.post("/v1/completions", json=ASKED | {"prompt": SECRET * 100_000}),
    ]
    with mock.patch("mstar.server.routes.text.read_json", side_effect=ZeroDivisionError):
        replies.append(await http.post("/v1/completions", headers={"connection": "close"}))
    lines = await logged(5)
    assert SECRET in replies[0].text
    assert [line["request_id"] for line in lines] == [r.headers["x-request-id"] for r in replies]
    assert [(line["outcome"], line["status"]) for line in lines] == [
        ("refused", 400),
        ("refused", 401),
        ("refused", 404),
        ("error", 400),
        ("error", 500),
    ]
    roots = [(await spans_of(collector, line["request_id"]))[-1] for line in lines]
    assert [root.failed for root in roots] == [False] * 4 + [True]


async def test_an_adapter_is_named_only_if_it_exists(engine, logged):
    with pytest.raises(RequestError):
        await reply_to(engine, "Hi", adapter=SECRET)
    with mock.patch.object(engine._started.adapters, "acquire", return_value=None):
        await reply_to(engine, "Hi", adapter="pirate", max_output_tokens=1)
    assert [line.get("adapter") for line in await logged(2)] == [None, "pirate"]


async def test_a_client_that_leaves_is_an_abort_with_its_tokens(http, logged):
    body = ASKED | {"max_tokens": 1500, "stream": True}
    async with http.stream("POST", "/v1/completions", json=body) as reply:
        await anext(reply.aiter_lines())
    [line] = await logged(1)
    assert (line["outcome"], line["status"]) == ("abort", 499)
    assert 0 < line["completion_tokens"] < 1500


async def test_each_request_of_a_socket_has_a_line(http, logged):
    url = f"ws://127.0.0.1:{http.base_url.port}/generate/ws"
    headers = {"x-request-id": "socket", "traceparent": TRACEPARENT}
    with pytest.raises(InvalidStatus) as denied:
        await connect(url, additional_headers=headers)
    assert denied.value.response.headers["x-request-id"] == "socket"
    async with connect(url, additional_headers=headers | KEY) as line:
        assert line.response.headers["x-request-id"] == "socket"
        await line.send(json.dumps({"request_id": "bad\nid", SECRET: 1}))
        await line.recv()
        await line.send(
            json.dumps({"request_id": "a", "text": "Hi", "model_kwargs": {"max_tokens": 2}})
        )
        while "finish" not in json.loads(await line.recv()):
            pass
    denial, *inside = await logged(3)
    assert (denial["request_id"], denial["status"]) == ("socket", 401)
    assert [(line["request_id"], line["outcome"]) for line in inside] == [
        ("bad_id", "refused"),
        ("a", "success"),
    ]
    assert {(line["x_request_id"], line["trace_id"]) for line in inside} == {("socket", TRACE)}


async def test_the_callers_sampling_is_followed_and_a_bad_header_ignored(http, collector):
    for name, parent in {"unsampled": TRACEPARENT[:-1] + "0", "odd": "00-nonsense"}.items():
        headers = {"x-request-id": name, "traceparent": parent}
        assert (await http.post("/v1/completions", json=ASKED, headers=headers)).is_success
    assert (await spans_of(collector, "odd"))[-1].parent == ""
    assert collector.of("unsampled") == []


@pytest.mark.slow
async def test_a_collector_that_never_answers_harms_nothing(monkeypatch):
    monkeypatch.setattr(spans, "FLUSH_SECONDS", 1)
    with socket.create_server(("127.0.0.1", 0)) as mute:
        monkeypatch.setenv(
            "OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{mute.getsockname()[1]}"
        )
        monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "1")
        async with engine_for("llama", "tiny") as engine:
            await reply_to(engine, "Hi", max_output_tokens=2)
            mute.settimeout(30)
            exporting, _ = await asyncio.to_thread(mute.accept)
            began = time.monotonic()
            assert (await reply_to(engine, "Hi", max_output_tokens=2)).usage
        assert time.monotonic() - began < 5
        exporting.close()


@pytest.mark.parametrize(
    ("variables", "exporter"),
    [
        ({}, None),
        ({"OTEL_SERVICE_NAME": "a"}, None),
        ({"OTEL_TRACES_EXPORTER": "otlp"}, "http/protobuf"),
        ({"OTEL_TRACES_EXPORTER": "console"}, "console"),
        ({"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": "grpc://a:4317"}, "grpc"),
        ({"OTEL_EXPORTER_OTLP_ENDPOINT": "http://a", "OTEL_TRACES_EXPORTER": "none"}, None),
        ({"OTEL_EXPORTER_OTLP_ENDPOINT": "http://a", "OTEL_SDK_DISABLED": "TRUE"}, None),
    ],
)
def test_the_variables_choose_the_exporter(variables, exporter):
    with mock.patch.dict("os.environ", variables, clear=True):
        assert spans.chosen_exporter() == exporter


def test_an_unknown_exporter_is_a_warning(monkeypatch, caplog):
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", "zipkin")
    assert spans.SpanSender.from_environment() is None
    assert "Tracing is off: 'zipkin'" in caplog.text
