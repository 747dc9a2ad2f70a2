"""Mooncake listens on every interface, so whatever starts it is `isolated`."""

import asyncio
import logging
import os
from importlib import metadata

import numpy as np
import psutil
import pytest

from mstar.config.schema import RANDOM_PREFIX
from mstar.errors import StartupError
from mstar.graph import Checkpoint
from mstar.model.smolvlm.model import SmolVLM
from mstar.protocol import Media
from mstar.transport import messages as wire
from mstar.transport import mooncake
from mstar.transport.arena import TransferError, create_segment
from mstar.transport.codec import INLINE_BYTES, Codec, Frame
from mstar.transport.mooncake import Mooncake
from mstar.transport.settings import Transport
from tests.support.engines import engine_for, reply_to, wait_until_idle
from tests.support.namespace import isolated
from tests.support.samples import circle, encoded

pytestmark = pytest.mark.slow

SEEDED = {"temperature": 1.0, "seed": 5, "max_output_tokens": 12, "ignore_eos": True}
PREFILL_APART = ["LLM:prefill", "LLM:decode"]


async def tokens_from(engine, requests):
    async with engine:
        replies = await asyncio.gather(
            *(reply_to(engine, *parts, raw=raw, **SEEDED) for parts, raw in requests)
        )
        await wait_until_idle(engine)
    return [reply.token_ids for reply in replies]


@isolated
async def test_an_encoder_apart_gives_the_colocated_tokens(tmp_path, caplog, capfd):
    caplog.set_level(logging.INFO, "mstar")
    checkpoint = Checkpoint(tmp_path, True)
    SmolVLM.write_configs(checkpoint, tiny=True)
    config = checkpoint.read("config.json", dict)
    # Finer patches, so that a tile's embeddings are too large to travel inline.
    config["vision_config"]["patch_size"], config["scale_factor"] = 2, 2
    checkpoint.write("config.json", config)
    pictures = [Media("image", encoded(circle(c, (100, 60)))) for c in ("red", "blue")]
    requests = [([picture, "What is it?"], None) for picture in pictures]
    weights = f"{RANDOM_PREFIX}{tmp_path}"
    expected = await tokens_from(engine_for("smolvlm", weights), requests)
    split = engine_for("smolvlm", weights, ["LLM", "vit_encoder"], protocol="TCP")
    assert await tokens_from(split, requests) == expected
    assert "worker 0: reading from worker 1 over TCP" in capfd.readouterr().err


@isolated
def test_reads_their_failures_and_ports():
    segments = {rank: create_segment() for rank in (wire.CONDUCTOR, 0, 1)}
    codecs = {rank: Codec(rank, segments, np.asarray, np.asarray) for rank in segments}
    # Mooncake reads its port range once per process, so these two share one.
    links = [Mooncake(Transport("TCP", 9000, "lo"), worker_index=1) for _ in range(2)]
    for rank, link in enumerate(links):
        codecs[rank].use_mooncake(link)
    ports = [c.laddr.port for c in psutil.Process().net_connections() if c.status == "LISTEN"]
    assert [port in range(9016, 9032) for port in ports] == [True] * 4

    def send(*messages, to=1):
        return codecs[to].decode(codecs[0].encode(Frame(0, list(messages), []), to)).messages

    def acknowledge(reader=1):
        assert codecs[0].offered_bytes
        tickets = list(codecs[reader].pulled.pop(0))
        codecs[0].decode(codecs[reader].encode(Frame(reader, [], tickets), 0))
        assert codecs[0].offered_bytes == 0

    # Longer than the landing buffer, and no multiple of it.
    array = np.arange(5_000_001)
    items, step = send(wire.Items(3, 0, 0, [array]), wire.ExecuteStep(1, [array[:INLINE_BYTES]]))
    np.testing.assert_array_equal(items.items[0], array, strict=True)
    np.testing.assert_array_equal(step.scheduled[0], array[:INLINE_BYTES], strict=True)
    assert links[0].arena.used_bytes == codecs[0].offered_bytes
    acknowledge()

    send(wire.Deliver(3, 0, array), to=wire.CONDUCTOR)
    assert links[0].arena.used_bytes == 0
    acknowledge(wire.CONDUCTOR)

    name, base = links[0].name, links[0].base
    # Nobody listens on the first, and the second lies outside the arena.
    for links[0].name, links[0].base in (("127.0.0.1:9100", base), (name, base + (1 << 40))):
        failed, spared = send(wire.Deliver(3, 0, [array, array]), wire.Cancel(4))
        assert (failed.request, failed.status, spared) == (3, 503, wire.Cancel(4))
        acknowledge()
    with pytest.raises(TransferError):
        send(wire.ExecuteStep(2, [array]))
    acknowledge()

    links[0].base = base
    np.testing.assert_array_equal(send(wire.Deliver(5, 0, array))[0].data, array)


@isolated
def test_rdma_never_turns_into_tcp(monkeypatch):
    monkeypatch.setenv("MC_FORCE_TCP", "0")
    # Hides the cards of a machine that has some.
    monkeypatch.setenv("MC_TE_FILTERS", "none")
    with pytest.raises(StartupError, match=r"cannot start on RDMA.*SHM, or TCP"):
        Mooncake(Transport("RDMA"), 0)
    assert "MC_FORCE_TCP" not in os.environ


@pytest.mark.parametrize(
    ("version", "warns"),
    [("0.3.9", True), ("0.3.12", True), ("0.3.12.post1", False), ("0.4.0", False)],
)
def test_old_versions_get_a_warning(monkeypatch, caplog, version, warns):
    monkeypatch.setattr(metadata, "version", lambda _: version)
    mooncake.warn_if_unsafe()
    assert ("CVE-2026-103764" in caplog.text) == warns
