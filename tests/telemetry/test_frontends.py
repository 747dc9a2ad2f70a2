"""One id, through the header, the log, the profile and the spans of each real frontend."""

import json
import os
import re
import time

import httpx
import pytest

from tests.support.metrics import Scrape
from tests.support.servers import is_gone, serving, wait_for
from tests.support.spans import PARENT, TRACE, TRACEPARENT, collecting
from tests.support.triton import grpc_client, tensors

pytestmark = pytest.mark.slow

SECRET = "xyzzy"
HEADERS = {"X-Request-Id": "mine-1", "traceparent": TRACEPARENT}


def ask_openai(server):
    """The id that the frontend knows the request by."""
    url, messages = f"{server.url}/v1/chat/completions", [{"role": "user", "content": SECRET}]
    body = {"model": "tuned", "messages": messages, "max_tokens": 4, "ignore_eos": True}
    reply = httpx.post(url, json=body, headers=HEADERS, timeout=60).raise_for_status()
    assert reply.headers["x-request-id"] == "mine-1"
    # The answer quotes the name of the misspelt option.
    body["mm_processor_kwargs"] = {SECRET: 1}
    assert httpx.post(url, json=body, headers=HEADERS).status_code == 400
    return reply.json()["id"].removeprefix("chatcmpl-")


def ask_triton(server):
    options = {"max_tokens": 4, "ignore_eos": True}
    headers = {name.lower(): value for name, value in HEADERS.items()}
    with grpc_client(server) as client:
        inputs = tensors(text_input=SECRET, sampling_parameters=options)
        reply = client.infer("tuned_unary", inputs, request_id="theirs-1", headers=headers)
    body = {"text_input": "Hi", "id": "theirs-2", SECRET: 1}
    refused = httpx.post(f"{server.url}/v2/models/tuned/generate", json=body, headers=HEADERS)
    assert SECRET in refused.text
    return reply.get_response().id


@pytest.mark.parametrize(
    ("frontend", "protocol", "metrics_offset"),
    [("standalone", "http/protobuf", 0), ("dynamo", "grpc", 1), ("triton", "http/protobuf", 2)],
)
def test_one_id_leads_everywhere(frontend, protocol, metrics_offset, tmp_path):
    flags = ["llama", "--weights", "tiny", "--frontend", frontend, "--served-model-name", "tuned"]
    flags += ["--enable-metrics", "--log-stats-file", profiles := tmp_path / "profiles"]
    # Only the shutdown can bring the spans in time.
    env = os.environ | {"OTEL_BSP_SCHEDULE_DELAY": "600000", "MSTAR_LOG_FORMAT": ""}
    if frontend == "dynamo":
        env["DYN_LOGGING_JSONL"] = "1"
    else:
        flags += ["--log-format", "json"]
    with (
        collecting(protocol) as collector,
        serving(*flags, env=env | collector.variables) as server,
    ):
        began = time.time()
        request_id = (ask_triton if frontend == "triton" else ask_openai)(server)
        ended, family = time.time(), server.family()
        url = f"http://127.0.0.1:{server.port + metrics_offset}/metrics"
        labels = {"model_name": "llama", "served_model_name": "tuned", "outcome": "success"}
        server.wait_for(lambda: Scrape(httpx.get(url).text)("requests_total", **labels), 10)
        server.process.terminate()
        assert server.process.wait(60) == 0
        log = server.log()
    wait_for(lambda: all(map(is_gone, family)), 5)
    print(log)

    lines = [json.loads(line) for line in log.splitlines() if line.startswith("{")]
    # Triton's own lines are text.
    assert len(lines) == len(log.splitlines()) or frontend == "triton"
    served, refused = (line for line in lines if line["target"] == "mstar.requests")
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT[\d:]{8}\.\d{3}Z", served["time"])
    assert (served["request_id"], served["trace_id"]) == (request_id, TRACE)
    assert served.get("x_request_id", request_id) == "mine-1"
    assert (served["model"], served["outcome"]) == ("tuned", "success")
    assert (served["completion_tokens"], served["finish_reason"]) == (4, "length")
    assert (refused["outcome"], refused["status"]) == ("refused", 400)
    assert refused["trace_id"] == TRACE
    assert refused.get("x_request_id", refused["request_id"]) in ("mine-1", "theirs-2")
    # Dynamo's frontend logs the errors that it sends.
    ours = re.sub(r'.*"target":"dynamo_llm::http.*', "", log)
    assert SECRET not in ours + str(collector.spans)

    assert f" Request profile: {request_id}\n" in profiles.read_text()
    assert " mine-1\n" in profiles.read_text()

    *found, refusal = collector.spans
    assert (refusal.attributes["mstar.outcome"], collector.of(request_id)[:5]) == ("refused", found)
    spans = {span.name: span for span in found}
    root = spans.pop("mstar.request")
    assert list(spans) == ["preprocess", "queue", "LLM.prefill", "LLM.decode"]
    assert {(span.trace, span.parent) for span in spans.values()} == {(TRACE, root.id)}
    # The other two put spans of their own in between.
    assert (root.trace, root.parent == PARENT) == (TRACE, frontend == "standalone")
    assert (root.service, root.attributes["gen_ai.usage.output_tokens"]) == ("mstar", 4)
    moments = [began, root.start, *(span.start for span in spans.values()), root.end, ended]
    assert moments == sorted(moments)
    assert spans["LLM.decode"].attributes["mstar.steps"] == 3
