"""No fault of one request makes Dynamo's router avoid the worker, or send the request again."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from mstar.processing.tool_format import NO_TOOLS
from tests.support.dynamo import dynamo_frontend
from tests.support.metrics import Scrape

pytestmark = pytest.mark.slow

CONFIG = """
model: tests.toys.failing_llama:FailingLlama
weights: tiny
max_concurrent_requests: 2
max_queued_requests: 0
upload_memory_mb: 1
"""
LONG = {"max_tokens": 2000, "stream": True}


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    (config := tmp_path_factory.mktemp("config") / "llama.yaml").write_text(CONFIG)
    flags = ("--config", config, "--timeout", 2, "--enable-metrics")
    variables = {"DYN_TCP_MAX_MESSAGE_SIZE": str(1 << 20)}
    with (
        dynamo_frontend(config.parent / "kv", "--migration-limit", "2", **variables) as dynamo,
        dynamo.worker("m", *flags) as worker,
    ):
        dynamo.wait_until_listed("m", worker)
        worker.wait_for(lambda: complete(dynamo.http).is_success)
        yield dynamo.http, worker


@pytest.fixture
def http(deployment):
    """Afterwards the very next request must succeed, and none may have been migrated."""
    http, worker = deployment
    worker.wait_for(lambda: not scrape(worker)("requests_in_flight"))
    before = migrations(http)
    yield http
    assert complete(http).status_code == 200
    assert migrations(http) == before


def migrations(http):
    return [line for line in http.get("/metrics").text.splitlines() if "migration_total{" in line]


def scrape(worker):
    return Scrape(httpx.get(f"{worker.url}/metrics").text)


def asking(**fields):
    return {"model": "m", "prompt": "Once", "max_tokens": 1, "ignore_eos": True} | fields


def complete(http, **fields):
    return http.post("/v1/completions", json=asking(**fields))


@contextlib.contextmanager
def stalled(worker):
    [rank] = worker.workers()
    rank.suspend()
    try:
        yield
    finally:
        rank.resume()


def test_a_timeout_and_a_full_queue_fail_only_their_requests(deployment, http):
    with stalled(deployment[1]), ThreadPoolExecutor(3) as pool:
        statuses = sorted(pool.map(lambda _: complete(http).status_code, range(3)))
    assert statuses == [500, 500, 503]


def chat_with_ballast(http, size):
    tool = {"type": "function", "function": {"name": "look", "description": "x" * size}}
    body = {"model": "m", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
    body["mm_processor_kwargs"] = {"tools": [tool], "tool_choice": "none"}
    return http.post("/v1/chat/completions", json=body).status_code


def test_a_request_past_the_upload_budget_is_refused_alone(deployment, http):
    worker = deployment[1]
    with ThreadPoolExecutor(1) as pool, stalled(worker):
        first = pool.submit(chat_with_ballast, http, 200_000)
        worker.wait_for(lambda: first.done() or scrape(worker)("requests_in_flight"))
        assert chat_with_ballast(http, 200_000) == 503
    assert chat_with_ballast(http, 200_000) == 200


def test_a_timeout_in_a_stream_fails_only_that_stream(deployment, http):
    with http.stream("POST", "/v1/completions", json=asking(**LONG)) as response:
        next(lines := response.iter_lines())
        with stalled(deployment[1]):
            assert '"code":500' in "".join(lines)


@pytest.mark.parametrize(
    ("asked", "seen"), [(408, 500), (409, 409), (413, 413), (429, 429), (500, 500), (502, 500)]
)
def test_a_failure_of_any_status_fails_only_its_request(http, asked, seen):
    assert complete(http, seed=asked).status_code == seen


def test_a_stray_connection_error_fails_only_its_request(http):
    assert complete(http, seed=1).status_code == 500


def test_a_request_too_large_for_the_hop_fails_alone(http):
    assert chat_with_ballast(http, 2 << 20) == 400


def test_a_client_that_leaves_harms_no_other(deployment, http):
    with http.stream("POST", "/v1/completions", json=asking(**LONG)) as response:
        next(response.iter_lines())
    with stalled(deployment[1]), pytest.raises(httpx.ReadTimeout):
        http.post("/v1/completions", json=asking(), timeout=0.3)


def test_a_tool_that_the_template_cannot_write_is_refused_with_the_cause(http):
    tool = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}
    body = {"model": "m", "messages": [{"role": "user", "content": "Hi"}], "tools": [tool]}
    response = http.post("/v1/chat/completions", json=body | {"tool_choice": "required"})
    assert (response.status_code, NO_TOOLS in response.text) == (400, True), response.text
