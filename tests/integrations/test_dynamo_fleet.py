"""Several workers behind one frontend. Event publishers listen everywhere, so it is `isolated`."""

import asyncio
import contextlib
import json
import random
import time

import httpx
import msgspec
import pytest

from tests.support.dynamo import dynamo_frontend
from tests.support.fine_tunes import adapter_for_tiny
from tests.support.metrics import Scrape
from tests.support.namespace import isolated

pytestmark = pytest.mark.slow

PAGES, PREFIX, PREFIXES = 256, 96, 10
CONFIG = f"model: llama\nweights: tiny\nresources: {{kv_cache: {{max_num_pages: {PAGES}}}}}\n"
ROUTER = ("--router-mode", "kv", "--migration-limit", "2")
BY_ADAPTER = {"DYN_LORA_ENABLED": "true", "DYN_LORA_ALLOCATION_ENABLED": "false"}


def tokens(seed, count):
    return random.Random(seed).choices(range(1, 200), k=count)


def asking(prompt, max_tokens, **fields):
    wanted = {"model": "m", "prompt": prompt, "max_tokens": max_tokens, "temperature": 0}
    return wanted | {"ignore_eos": True} | fields


def scrape(worker):
    return Scrape(httpx.get(f"{worker.url}/metrics").text)


async def until(condition, seconds=10):
    deadline = time.monotonic() + seconds
    while not (result := await asyncio.to_thread(condition)):
        assert time.monotonic() < deadline
        await asyncio.sleep(0.02)
    return result


class Fleet:
    def __init__(self, dynamo, config, processes):
        self._dynamo, self._config, self._processes = dynamo, config, processes
        self.http = httpx.AsyncClient(base_url=dynamo.frontend.url, timeout=120)
        self.workers = []

    async def grow(self, count=1):
        flags = ("--config", self._config, "--publish-events", "--enable-metrics")
        flags += ("--allow-runtime-lora",)
        new = [
            self._processes.enter_context(self._dynamo.worker("m", *flags)) for _ in range(count)
        ]
        for worker in new:
            await asyncio.to_thread(self._dynamo.wait_until_listed, "m", worker)
        self.workers += new
        # The router learns of each worker a moment after it is listed.
        deadline = time.monotonic() + 20
        while not all(scrape(worker)("requests_total") for worker in new):
            assert time.monotonic() < deadline, "a worker gets no requests"
            await asyncio.gather(*(self.complete(tokens(None, 8), 4) for _ in range(4)))

    async def complete(self, *arguments, **fields):
        reply = await self.http.post("/v1/completions", json=asking(*arguments, **fields))
        assert reply.status_code == 200, reply.text
        return reply.json()

    def stream(self, *arguments):
        return self.http.stream("POST", "/v1/completions", json=asking(*arguments, stream=True))

    def busy_worker(self):
        [worker] = [worker for worker in self.workers if scrape(worker)("requests_in_flight")]
        return worker

    def hits(self):
        return sum(scrape(worker)("prefix_cache_hit_tokens_total") for worker in self.workers)


async def repeated_prefixes_reach_their_worker(fleet):
    traced = {"nvext": {"extra_fields": ["worker_id", "timing"]}}

    async def ask(prefix, ending):
        reply = await fleet.complete(tokens(prefix, PREFIX) + tokens(ending, 5), 2, **traced)
        return reply["nvext"]["worker_id"]["decode_worker_id"], reply["nvext"]["timing"]

    # Together, so that both workers get some.
    firsts = await asyncio.gather(*(ask(prefix, "first") for prefix in range(PREFIXES)))
    owners = [worker for worker, _ in firsts]
    assert len(set(owners)) == 2
    await asyncio.sleep(1.5)
    before, repeats = fleet.hits(), [(p, f"again {n}") for n in range(3) for p in range(PREFIXES)]
    right = [(await ask(prefix, ending))[0] == owners[prefix] for prefix, ending in repeats]
    assert sum(right) >= 0.9 * len(repeats)
    await until(lambda: fleet.hits() - before >= sum(right) * PREFIX)

    # The router knows each page's salt.
    async def salted(salt):
        extensions = traced["nvext"] | {"cache_salt": salt}
        reply = await fleet.complete(tokens(0, PREFIX + 1), 2, nvext=extensions)
        await asyncio.sleep(0.3)
        return reply["nvext"]["timing"]["kv_hit_rate"] > 0.8

    assert [await salted(salt) for salt in "aba"] == [False, False, True]

    # Once the pages are evicted, the router no longer counts on them.
    assert (await ask(0, "still there"))[1]["kv_hit_rate"] > 0.8
    await asyncio.gather(*(fleet.complete(tokens(f"flood {n}", 1000), 1) for n in range(16)))
    await asyncio.sleep(0.5)
    assert (await ask(0, "gone"))[1]["kv_hit_rate"] == 0


async def adapters_reach_the_workers_that_have_them(fleet, one, two):
    prompt, traced = tokens("tuned", PREFIX + 1), {"extra_fields": ["worker_id", "timing"]}
    first, second = (f"{worker.url}/v1/loras" for worker in fleet.workers)

    async def ask(model, prompt=prompt):
        reply = await fleet.complete(prompt, 6, model=model, nvext=traced)
        assert reply["model"] == model
        found, text = reply["nvext"], reply["choices"][0]["text"]
        return text, found["worker_id"]["decode_worker_id"], found["timing"]["kv_hit_rate"] > 0.8

    async def load(url, name, folder):
        body = {"lora_name": name, "source": {"uri": f"file://{folder}"}}
        return (await fleet.http.post(url, json=body)).json()

    async def until_listed(name, listed=True):
        models = fleet.http.base_url.join("/v1/models")
        await until(lambda: (f'"{name}"' in httpx.get(models).text) == listed)

    async def cached(model):
        """The router hears of the pages a moment after the reply."""
        async with asyncio.timeout(10):
            while not (outcome := await ask(model))[2]:  # noqa: ASYNC110
                await asyncio.sleep(0.1)
        return outcome

    # Dynamo's operator repeats its requests.
    assert [(await load(first, "org/a", one))["status"] for _ in range(2)] == ["success"] * 2
    for name, folder, cause in [
        ("org/a", two, "already loaded"),
        ("ORG_a", two, "case or punctuation"),
        ("m", two, "the model itself"),
        ("b", two / "none", "cannot fetch"),
    ]:
        assert cause in (await load(first, name, folder))["message"]
    assert list((await fleet.http.get(first)).json()["loras"]) == ["org/a"]
    await until_listed("org/a")
    spread = await asyncio.gather(*(ask("org/a", tokens(None, 40)) for _ in range(8)))
    [holder] = {worker for _, worker, _ in spread}

    # The base's pages are of no use to an adapter, nor are those of another adapter.
    base_text, *_ = await cached("m")
    text, _, hit = await ask("org/a")
    assert (text != base_text, hit) == (True, False)
    for url, name, folder in ((second, "org/a", one), (first, "b", two)):
        assert (await load(url, name, folder))["status"] == "success"
    await until_listed("b")
    assert await cached("org/a") == (text, holder, True)
    other_text, _, hit = await ask("b")
    assert (other_text not in (text, base_text), hit) == (True, False)

    # A name comes back with other weights. Its new pages outlast the eviction of its old ones.
    await cached("b")
    assert (await fleet.http.delete(f"{first}/b")).json()["status"] == "success"
    await until_listed("b", listed=False)
    assert (
        await fleet.http.post("/v1/completions", json=asking(prompt, 1, model="b"))
    ).status_code == 404
    await load(first, "b", one)
    await until_listed("b")
    for flood in range(6):
        assert (await ask("b"))[:2] == (text, holder)
        await fleet.complete(tokens(f"tuned flood {flood}", 1000), 1, model="b")
    await asyncio.sleep(0.5)
    assert await ask("b") == (text, holder, True)


async def the_planner_hears_of_steps(fleet, dynamo, monkeypatch):
    for name, value in dynamo.environment.items():
        monkeypatch.setenv(name, value)
    from dynamo.llm import FpmEventSubscriber
    from dynamo.runtime import DistributedRuntime

    runtime = DistributedRuntime(asyncio.get_running_loop(), "file", "tcp", event_plane="zmq")
    subscriber = FpmEventSubscriber(runtime.endpoint("dynamo.m.generate"))

    def decoding_step():
        step = msgspec.msgpack.decode(subscriber.recv())
        return step["scheduled_requests"]["num_decode_requests"] and step

    async def keep_busy():
        while True:
            await fleet.complete(tokens(None, 20), 100)

    load = asyncio.create_task(keep_busy())
    step = await until(decoding_step, 20)
    load.cancel()
    subscriber.shutdown()
    runtime.shutdown()
    assert step["wall_time"] > 0
    assert 20 <= step["scheduled_requests"]["sum_decode_kv_tokens"] <= 120


async def a_disconnect_frees_the_pages(fleet):
    await until(lambda: not any(scrape(w)("requests_in_flight") for w in fleet.workers))
    async with fleet.stream(tokens(1, 20), 1900) as response:
        lines = response.aiter_lines()
        await anext(lines)
        worker = fleet.busy_worker()
        aborts = scrape(worker)("requests_total", outcome="abort")
    # A request stops draining only when its pages are free.
    await until(lambda: not scrape(worker)("conductor_requests"), seconds=1)
    assert scrape(worker)("requests_total", outcome="abort") == aborts + 1
    await until(lambda: (now := scrape(worker))("kv_pages_used") == now("kv_pages_cached"))


async def a_stream_survives_its_worker(fleet):
    prompt, pieces = tokens(2, 20), []
    expected = (await fleet.complete(prompt, 1000))["choices"][0]["text"]
    async with fleet.stream(prompt, 1000) as response:
        async for line in response.aiter_lines():
            if line.startswith("data: {"):
                pieces += [choice["text"] for choice in json.loads(line[6:])["choices"]]
            if len(pieces) >= 5 and len(fleet.workers) == 2:
                fleet.workers.remove(victim := fleet.busy_worker())
                served = scrape(fleet.workers[0])("data_worker_preprocess_seconds_count")
                victim.process.kill()
    assert "".join(pieces) == expected
    assert scrape(fleet.workers[0])("data_worker_preprocess_seconds_count") == served + 1


async def a_rolling_restart_loses_nothing(fleet):
    outcomes, restarted = [], asyncio.Event()

    async def client():
        while len(outcomes) < 500 or not restarted.is_set():
            reply = await fleet.http.post("/v1/completions", json=asking(tokens(None, 20), 12))
            outcomes.append(reply.is_success and reply.json()["usage"]["completion_tokens"])
            # Leaves the starting worker some of the CPU.
            await asyncio.sleep(0.1)

    clients = asyncio.gather(*(client() for _ in range(4)))
    for old in list(fleet.workers):
        await fleet.grow()
        fleet.workers.remove(old)
        old.process.terminate()
        assert await asyncio.to_thread(old.process.wait, 60) == 0
    restarted.set()
    await clients
    assert set(outcomes) == {12}


@isolated
async def test_a_fleet_routes_by_prefix_and_outlives_its_workers(tmp_path, monkeypatch):
    (config := tmp_path / "llama.yaml").write_text(CONFIG)
    from transformers import AutoModelForCausalLM

    adapters = [
        adapter_for_tiny("llama", AutoModelForCausalLM, tmp_path / str(n), seed=n) for n in (1, 2)
    ]
    with (
        dynamo_frontend(tmp_path / "kv", *ROUTER, **BY_ADAPTER) as dynamo,
        contextlib.ExitStack() as processes,
    ):
        fleet = Fleet(dynamo, config, processes)
        await fleet.grow(2)
        await repeated_prefixes_reach_their_worker(fleet)
        await adapters_reach_the_workers_that_have_them(fleet, *adapters)
        await the_planner_hears_of_steps(fleet, dynamo, monkeypatch)
        await a_disconnect_frees_the_pages(fleet)
        await a_rolling_restart_loses_nothing(fleet)
        await a_stream_survives_its_worker(fleet)
