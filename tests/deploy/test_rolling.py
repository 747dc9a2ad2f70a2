"""New weights under one name, behind Dynamo's own frontend."""

import contextlib
import dataclasses
import json
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.support.dynamo import dynamo_frontend

pytestmark = pytest.mark.slow


def health(worker):
    return httpx.get(f"{worker.url}/health").status_code


def test_a_roll_loses_no_request_and_a_rejected_worker_is_unready(tiny_llama, tmp_path):
    shutil.copytree(tiny_llama[0], tuned := tmp_path / "tuned")
    config = json.loads((tuned / "config.json").read_text())
    (tuned / "config.json").write_text(json.dumps(config | {"transformers_version": "5.99.0"}))
    flags, (replies, done) = ("--namespace-prefix", "dynamo"), ([], threading.Event())

    with dynamo_frontend(tmp_path / "kv", *flags) as dynamo, contextlib.ExitStack() as stack:

        def ask():
            body = {"model": "m", "prompt": [1, 2, 3], "max_tokens": 2, "ignore_eos": True}
            while not done.is_set():
                replies.append(dynamo.http.post("/v1/completions", json=body))

        def start(weights, suffix):
            variables = {"DYN_NAMESPACE_WORKER_SUFFIX": suffix}
            joined = dataclasses.replace(dynamo, environment=dynamo.environment | variables)
            return stack.enter_context(joined.worker("m", "llama", "--weights", weights))

        def wait_for_replies(count):
            wanted = len(replies) + count
            dynamo.frontend.wait_for(lambda: len(replies) >= wanted, 60)

        old, new = (start(tiny_llama[0], "v1"), start(tuned, "v2"))
        dynamo.wait_until_listed("m", old)
        rejected = start(tuned, "v1")
        rejected.wait_for(lambda: "Dynamo would reject" in rejected.log())
        new.wait_for(lambda: "Registered" in new.log())
        assert [health(worker) for worker in (old, rejected, new)] == [200, 503, 200]

        with ThreadPoolExecutor(3) as clients:
            asking = [clients.submit(ask) for _ in range(3)]
            try:
                wait_for_replies(20)
                time.sleep(1)
                old.process.terminate()
                assert old.process.wait(60) == 0
                wait_for_replies(20)
            finally:
                done.set()
        assert "-leaving" in dynamo.frontend.log()
        assert [client.result() for client in asking] == [None] * 3
        assert [reply.text for reply in replies if reply.status_code != 200] == []
        assert {reply.json()["usage"]["completion_tokens"] for reply in replies} == {2}

        # Nothing stands in its way now.
        rejected.wait_for(lambda: health(rejected) == 200, 30)
        for worker in (rejected, new):
            worker.process.terminate()
        assert [worker.process.wait(60) for worker in (rejected, new)] == [0, 0]
