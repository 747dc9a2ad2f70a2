"""`python -m mstar.integrations.dynamo` behind a frontend that was started separately."""

import os
import sys

import httpx
import pytest

from mstar.integrations.dynamo.local import local_environment
from tests.support.samples import circle, encoded, picture_question
from tests.support.servers import (
    assert_listens_on_loopback_only,
    assert_work_stops,
    free_port,
    running,
)

pytestmark = pytest.mark.slow

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    port = free_port()
    env = os.environ | local_environment(str(tmp_path_factory.mktemp("discovery")))
    # With a system port the frontend gets the tokenizer from the worker, as it does across hosts.
    worker_env = env | {"DYN_SYSTEM_PORT": str(port + 1)}
    address = ["--http-host", "127.0.0.1", "--http-port", str(port)]
    module = [sys.executable, "-m"]
    with (
        running([*module, "dynamo.frontend", *address], port, env) as frontend,
        running(
            [*module, "mstar.integrations.dynamo", "smolvlm", "--weights", "tiny"],
            port + 1,
            worker_env,
        ) as worker,
        httpx.Client(
            base_url=frontend.url, transport=httpx.HTTPTransport(retries=8), timeout=60
        ) as http,
    ):
        worker.wait_for(lambda: "Registered 'smolvlm'" in worker.log())
        frontend.wait_for(lambda: "smolvlm" in http.get("/v1/models").text, 20)
        yield http, worker
    assert worker.process.returncode == 0


def chat(http, **body):
    return http.post(
        "/v1/chat/completions", json={"model": "smolvlm", "messages": HELLO, "max_tokens": 5} | body
    )


def test_the_worker_is_healthy_and_private(deployment):
    _, worker = deployment
    assert httpx.get(f"{worker.url}/health").status_code == 200
    assert_listens_on_loopback_only(worker)


def test_limits_logprobs_and_completions(deployment):
    http, _ = deployment
    [choice] = chat(http, logprobs=True, top_logprobs=2).json()["choices"]
    assert (choice["finish_reason"], len(choice["logprobs"]["content"])) == ("length", 5)
    body = {"model": "smolvlm", "prompt": "Once", "max_tokens": 7, "ignore_eos": True}
    assert http.post("/v1/completions", json=body).json()["usage"]["completion_tokens"] == 7


def test_detail_reaches_the_model(deployment):
    http, _ = deployment
    picture = encoded(circle(size=(130, 130)))
    replies = [
        chat(http, messages=picture_question(picture, "?", detail=d))
        for d in ("low", "auto", "high")
    ]
    low, auto, high = (reply.json()["usage"]["prompt_tokens"] for reply in replies)
    assert low < auto < high


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"messages": picture_question(b"junk", "?")}, "the image is not one of"),
        ({"allowed_token_ids": [5]}, "allowed_token_ids"),
        ({"n": 2}, "n above 1"),
        ({"max_tokens": 5000}, "4096"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"mm_processor_kwargs": {"sead": 1}}, "did you mean 'seed'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_requests_get_a_400_with_the_cause(deployment, body, cause):
    response = chat(deployment[0], **body)
    assert (response.status_code, cause in response.text) == (400, True), response.text


def test_a_disconnect_stops_the_work(deployment):
    http, worker = deployment
    body = {"model": "smolvlm", "messages": HELLO, "ignore_eos": True, "stream": True}
    with http.stream("POST", "/v1/chat/completions", json=body) as response:
        assert next(response.iter_lines()).startswith("data:")
    assert_work_stops(worker)
