"""Encode, prefill and decode workers on hosts of their own, which find each other through etcd."""

import asyncio
import contextlib
import signal
import sys
from pathlib import Path

import httpx
import pytest

from mstar.errors import StartupError
from mstar.integrations.dynamo.roles import WorkerRole
from tests.support.dynamo import addresses, dynamo_frontend
from tests.support.engines import engine_for
from tests.support.fine_tunes import adapter_for_tiny
from tests.support.http import client_of
from tests.support.metrics import Scrape
from tests.support.namespace import BRIDGE, hosts, isolated
from tests.support.samples import circle, encoded, picture_question
from tests.support.servers import is_gone, running, wait_for

ETCD = f"http://{BRIDGE}:2379"
SEEDED = {"model": "m", "temperature": 1, "seed": 5, "max_tokens": 16, "ignore_eos": True}
ROLES = {"encode": (), "prefill": ("--use-encoder",), "decode": ()}
BODIES = [
    SEEDED | {"messages": picture_question(encoded(circle("red", (130, 130))), "What is it?")},
    SEEDED | {"messages": [{"role": "user", "content": "Tell me a long story. " * 20}]},
    SEEDED | {"messages": [{"role": "user", "content": "And another. " * 20}]},
]
BODIES.append(BODIES[0] | {"model": "tuned"})


def outcome(response):
    assert response.status_code == 200, response.text
    reply = response.json()
    return reply["choices"][0]["message"]["content"], reply["usage"]["total_tokens"]


def scrape(worker):
    return Scrape(httpx.get(f"{worker.url}/metrics").text)


@contextlib.contextmanager
def cluster(folder, adapter):
    etcd = [Path(sys.executable).with_name("etcd"), "--data-dir", folder / "etcd"]
    etcd += ["--listen-client-urls", ETCD, "--advertise-client-urls", ETCD]
    found_by = {"DYN_DISCOVERY_BACKEND": "etcd", "ETCD_ENDPOINTS": ETCD} | addresses(BRIDGE)
    with contextlib.ExitStack() as stack:
        places = stack.enter_context(hosts(len(ROLES)))
        server = stack.enter_context(running(etcd))
        server.wait_for(lambda: "serving insecure client" in server.log().replace("traffic ", ""))
        dynamo = stack.enter_context(dynamo_frontend(folder, **found_by))
        flags = ("smolvlm", "--weights", "tiny", "--lora-modules", f"tuned={adapter}")
        flags += ("--enable-metrics", "--role")
        workers = [
            stack.enter_context(dynamo.worker("m", *flags, role, *ROLES[role], host=place))
            for role, place in zip(ROLES, places, strict=True)
        ]
        for worker in workers:
            worker.wait_for(lambda worker=worker: "Registered" in worker.log())
        dynamo.wait_until_listed("m", workers[0])
        yield dynamo, workers


def unread_bytes(process):
    """In the sockets of the process's namespace that are on Mooncake's ports."""
    tables = [Path(f"/proc/{process.pid}/net/{name}").read_text() for name in ("tcp", "tcp6")]
    rows = [line.split() for table in tables for line in table.splitlines()[1:]]
    own = [row for row in rows if int(row[1].split(":")[1], 16) in range(8080, 8096)]
    return sum(int(row[4].split(":")[1], 16) for row in own)


@pytest.mark.slow
@isolated
async def test_three_hosts_give_the_aggregated_reply_and_survive_a_kill(tmp_path):
    from transformers import AutoModelForImageTextToText

    async def aggregated():
        engine = engine_for("smolvlm", "tiny", lora_modules={"tuned": str(adapter)})
        async with engine, client_of(engine, name="m") as http:
            return [outcome(await http.post("/v1/chat/completions", json=b)) for b in BODIES]

    # It changes both the encoder and the language model.
    adapter = adapter_for_tiny("smolvlm", AutoModelForImageTextToText, tmp_path / "tuned")
    expected = await aggregated()
    with cluster(tmp_path, adapter) as (dynamo, (encoder, prefiller, decoder)):

        def ask(body):
            return dynamo.http.post("/v1/chat/completions", json=body)

        assert [outcome(ask(body)) for body in BODIES[:2]] == expected[:2]
        junk = ask(SEEDED | {"messages": picture_question(b"junk", "?")})
        assert (junk.status_code, "the image is not one of" in junk.text) == (400, True), junk.text
        # Of each prompt, the decode worker ran the last token and no more.
        wait_for(lambda: scrape(decoder)("batch_size_count", graph_walk="prefill") == 2, 10)
        assert scrape(decoder)("prefix_cache_query_tokens_total") == 2
        assert scrape(decoder).by("transfers_total", "src", transport="TCP") == {"LLM": 2}
        assert scrape(prefiller)("transfers_total", src="vit_encoder", transport="TCP") > 0
        wait_for(lambda: scrape(encoder)("batch_size_count", component="vit_encoder"), 10)
        for worker in (prefiller, decoder):
            assert scrape(worker)("batch_size_count", component="vit_encoder") == 0

        assert outcome(ask(BODIES[3])) == expected[3] != expected[0]
        wait_for(lambda: scrape(decoder)("prefix_cache_query_tokens_total") == 3, 10)
        assert scrape(prefiller)("batch_size_count", component="vit_encoder") == 0
        wait_for(lambda: not scrape(decoder)("conductor_requests"), 5)

        # The decode worker is held until the cache is ready, and the prefill worker from then on.
        [sender], [reader] = prefiller.workers(), decoder.workers()
        reader.send_signal(signal.SIGSTOP)
        asking = asyncio.ensure_future(asyncio.to_thread(ask, BODIES[2]))
        await asyncio.to_thread(wait_for, lambda: scrape(decoder)("conductor_requests"), 10)
        sender.send_signal(signal.SIGSTOP)
        reader.send_signal(signal.SIGCONT)
        wait_for(lambda: unread_bytes(sender), 10)
        family = prefiller.family()
        sender.kill()
        prefiller.process.kill()
        assert outcome(await asyncio.wait_for(asking, 8)) == expected[2]
        assert "did not arrive" in decoder.log()
        wait_for(lambda: all(map(is_gone, family)), 5)
        wait_for(lambda: not scrape(decoder)("conductor_requests"), 5)
        wait_for(lambda: (now := scrape(decoder))("kv_pages_used") == now("kv_pages_cached"), 5)
        assert decoder.process.poll() is None


@pytest.mark.parametrize(
    "duty", [{"role": "decode", "use_encoder": True}, {"role": "encode", "publish_events": True}]
)
def test_flags_that_would_do_nothing_are_refused(duty):
    with pytest.raises(StartupError, match="--"):
        WorkerRole(**duty)


def test_metrics_with_no_port_to_show_them_on_are_refused():
    command = [sys.executable, "-m", "mstar.integrations.dynamo", "llama", "--enable-metrics"]
    with running(command) as worker:
        assert (worker.process.wait(60), "set DYN_SYSTEM_PORT" in worker.log()) == (2, True)
