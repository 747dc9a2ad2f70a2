"""Requests divided between engines. Mooncake listens on every interface, so all is `isolated`."""

import asyncio
import contextlib
import os
import shutil
import signal

import numpy as np
import pytest
from msgspec import structs
from safetensors.numpy import load_file, save_file

from mstar.distributed.kv_buffer import KVBuffer, fetch, unpack
from mstar.engine import Telemetry
from mstar.engine.fingerprint import fingerprint
from mstar.errors import BadRequest
from mstar.graph import Checkpoint
from mstar.model.llama.model import Llama
from mstar.protocol import Chunk, Media
from mstar.transport.arena import TransferError
from mstar.transport.mooncake import Mooncake
from mstar.transport.settings import Transport
from tests.support.adapters import write_adapter
from tests.support.checkpoints import write_tiny_decoder
from tests.support.engines import engine_for, request_for, wait_until_idle
from tests.support.metrics import reported
from tests.support.namespace import isolated
from tests.support.samples import circle, encoded

pytestmark = pytest.mark.slow

SEEDED = {"temperature": 1, "seed": 5, "max_output_tokens": 12, "ignore_eos": True}
SEEDED |= {"repetition_penalty": 3, "logprobs": 0}


def question(colour, **options):
    picture = Media("image", encoded(circle(colour, (130, 130))))
    return request_for(picture, "What is it?", **SEEDED | options)


async def answer(engine, request, handoff=None):
    chunks = engine.generate(structs.replace(request, handoff=handoff))
    reply = Chunk.join_text([chunk async for chunk in chunks])
    return reply.token_ids, pytest.approx([entry.chosen for entry in reply.logprobs], abs=1e-3)


@isolated
async def test_three_engines_give_the_reply_of_one(caplog, monkeypatch):
    def engine(role, **layout):
        return engine_for("smolvlm", "tiny", role=role, telemetry=Telemetry(metrics=True), **layout)

    in_lockstep = [{"node_names": ["vit_encoder", "LLM"], "ranks": [0, 1], "tp_size": 2}]
    engines = engine("encode"), engine("prefill"), engine("decode", node_groups=in_lockstep)
    encoder, prefiller, decoder = engines
    async with contextlib.AsyncExitStack() as running:
        await asyncio.gather(*map(running.enter_async_context, engines))

        async def divided(request):
            encoding = await encoder.hand_off(request)
            handoff = await prefiller.hand_off(structs.replace(request, handoff=encoding))
            return await answer(decoder, request, handoff)

        requests = [question("red"), question("blue"), request_for("No picture.", **SEEDED)]
        replies = await asyncio.gather(*map(divided, requests))
        scrapes = await asyncio.gather(*map(reported, engines))
        assert [set(scrape.by("batch_size_count", "component")) for scrape in scrapes] == [
            {"vit_encoder"},
            {"LLM"},
            {"LLM"},
        ]
        assert scrapes[2].by("transfers_total", "src", "dst", transport="TCP") == {"LLM LLM": 3}
        assert scrapes[1]("transfers_total", src="vit_encoder", dst="LLM", transport="TCP") >= 2
        assert (await encoder.stats()).workers[0].pages_total == {}
        assert "handoff" not in caplog.text.replace("Handoffs", "")
        for request, (tokens, logprobs) in zip(requests, replies, strict=True):
            alone, expected = await answer(decoder, request)
            assert (tokens, logprobs.expected) == (alone, expected)

        # What cannot be used is computed again.
        red, blue = requests[:2]
        handoff = await prefiller.hand_off(red)
        assert (await answer(decoder, blue, handoff))[0] == replies[1][0]
        assert "for another prompt" in caplog.text
        assert (await answer(decoder, red, await encoder.hand_off(red)))[0] == replies[0][0]
        assert await prefiller.hand_off(request_for(raw=[7])) == {}
        assert await prefiller.hand_off(question("red", prompt_logprobs=0)) == {}
        caplog.clear()
        assert (await answer(decoder, question("red", cache_salt="a"), handoff))[0] == replies[0][0]
        assert "for another prompt" in caplog.text
        with pytest.raises(BadRequest, match="malformed"):
            await answer(decoder, red, {"kind": "cache"})
        for idle in engines:
            await wait_until_idle(idle)

        # A read from a frozen engine holds up no other request, and an abort does not wait for it.
        os.kill(prefiller.worker_pids[0], signal.SIGSTOP)
        stalled = [asyncio.create_task(answer(decoder, red, handoff)) for _ in range(2)]
        assert (await answer(decoder, blue))[0] == replies[1][0]
        assert not any(task.done() for task in stalled)
        stalled[0].cancel()
        monkeypatch.setattr("mstar.engine.handoff._READ_TIMEOUT_SECONDS", 0.2)
        assert (await answer(decoder, red, handoff))[0] == replies[0][0]
        assert "took too long" in caplog.text
        caplog.clear()
        os.kill(prefiller.worker_pids[0], signal.SIGKILL)
        assert (await stalled[1])[0] == replies[0][0]
        assert "did not arrive" in caplog.text
        await wait_until_idle(decoder)


@isolated
def test_a_reader_never_gets_a_transfer_that_was_overwritten():
    giver, taker = (Mooncake(Transport("TCP", 9000, "lo"), 0) for _ in range(2))
    ring, random = KVBuffer(giver, 1 << 16, np.asarray), np.random.default_rng(0)
    assert ring.put(np.zeros(1 << 16, np.uint8)) is None
    left, outcomes = [], []
    for _ in range(60):
        array = random.random((random.integers(0, 900), 3))
        left.append((ring.put({"data": [array, 7]}), array))
        for age, (descriptor, expected) in enumerate(reversed(left[-12:])):
            try:
                found, number = unpack(descriptor, fetch(taker, descriptor), np.asarray)["data"]
            except TransferError:
                outcomes.append(age)
            else:
                np.testing.assert_array_equal(found, expected, strict=True)
                assert number == 7
    assert min(outcomes) >= 2


@isolated
async def test_state_from_other_weights_is_computed_again_and_never_cached(tmp_path, caplog):
    base = write_tiny_decoder(ours := tmp_path / "ours", "llama")
    one, other = (str(tmp_path / name) for name in ("one", "other"))
    for seed, folder in enumerate([one, other]):
        write_adapter(base, folder, seed)
    copy, tuned = (shutil.copytree(ours, tmp_path / name) for name in ("copy", "tuned"))
    # A fine-tune of one row.
    key, index = "model.layers.0.self_attn.v_proj.weight", "model.safetensors.index.json"
    shard = tuned / Checkpoint(tuned).read(index, dict)["weight_map"][key]
    tensors = {name: tensor.copy() for name, tensor in load_file(shard).items()}
    tensors[key][70] *= -20
    save_file(tensors, shard)
    fp8 = [{"node_names": ["LLM"], "ranks": [0], "quantization": "fp8"}]
    decoder, same, *others = engines = (
        engine_for("llama", ours, role="decode", lora_modules={"a": one, "b": one}),
        engine_for("llama", copy, role="prefill", lora_modules={"a": one, "b": other}),
        engine_for("llama", tuned, role="prefill"),
        engine_for("llama", ours, role="prefill", node_groups=fp8),
        engine_for("llama", ours, role="prefill", dtype="bfloat16"),
    )
    async with contextlib.AsyncExitStack() as running:
        await asyncio.gather(*map(running.enter_async_context, engines))
        cases = [(same, "a"), (same, "b"), *((prefiller, None) for prefiller in [same, *others])]
        for number, (prefiller, adapter) in enumerate(cases):
            caplog.clear()
            asked = {"raw": list(range(number, number + 300)), "adapter": adapter} | SEEDED
            request = request_for(**asked)
            divided = await answer(decoder, request, await prefiller.hand_off(request))
            assert ("computed again" in caplog.text) == (prefiller is not same or adapter == "b")
            from_the_cache = await answer(decoder, request)
            alone = await answer(decoder, request_for(prefix_cache=False, **asked))
            for tokens, logprobs in (divided, from_the_cache):
                assert (tokens, logprobs.expected) == alone


def test_a_fingerprint_covers_the_configs_and_no_stray_file(tmp_path):
    def identify():
        return asyncio.run(fingerprint(Llama(Checkpoint(tmp_path), None)))

    write_tiny_decoder(tmp_path, "llama")
    first = identify()
    (tmp_path / "model_old.safetensors").write_bytes(b"old")
    Checkpoint(tmp_path).write("generation_config.json", {"temperature": 0.1})
    assert identify() == first
    write_tiny_decoder(tmp_path, "llama", rope_parameters={"rope_theta": 5.0})
    assert identify() != first
