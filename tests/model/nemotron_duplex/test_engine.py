"""Whole calls through real workers, against the makers' modules joined in their order."""

import asyncio
import base64
import json
import sys

import numpy as np
import pytest
from tokenizers import Tokenizer
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from mstar.errors import RequestError
from mstar.media.raw import sound_file
from mstar.protocol import GenerateRequest, Media, Message
from tests.model.nemotron_duplex.checkpoints import CALLS, END, LAG, PAD, START, recorded, speech
from tests.support.engines import DEVICES, engine_for, request_for, wait_until_idle
from tests.support.servers import serving

MODEL = "mstar.model.nemotron_duplex.model:NemotronDuplex"
BOTH, FRAME = ["text", "audio"], 1764


@pytest.fixture(scope="module", params=DEVICES)
async def engine(request, folder):
    settings = {"model_kwargs": {"max_session_s": 2.4}, "max_concurrent_requests": 4}
    async with engine_for(
        MODEL, folder, device=request.param, dtype="float32", run_ahead=False, **settings
    ) as engine:
        yield engine


def clip(samples, rate=16_000):
    return Media("audio", sound_file(samples, rate))


async def read(chunks):
    """The text, the samples and the last chunk."""
    chunks = [chunk async for chunk in chunks]
    pcm = b"".join(chunk.data for chunk in chunks if chunk.modality == "audio")
    return "".join(chunk.text for chunk in chunks), np.frombuffer(pcm, "<i2") / 32767, chunks[-1]


def whole(engine, call, outputs=BOTH, **options):
    parts = CALLS[call][0], clip(speech(call))
    return read(engine.generate(request_for(*parts, outputs=outputs, **options)))


async def live(engine, call, piece, **options):
    opened = await engine.open_call(request_for(CALLS[call][0], outputs=BOTH, **options))
    reply, samples = asyncio.create_task(read(opened.chunks())), speech(call)
    for start in range(0, len(samples), piece):
        await opened.append(clip(samples[start : start + piece]))
    await opened.end_input()
    return await reply


def recorded_text(folder, call):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer/tokenizer.json"))
    [newline] = tokenizer.encode("\n").ids
    said = [token for token, _ in recorded()[f"{call}.said"] if token not in (START, PAD)]
    return tokenizer.decode([newline if token == END else token for token in said])


def assert_as_recorded(folder, call, reply):
    text, sound, last = reply
    assert text == recorded_text(folder, call)
    assert (len(sound), last.finish_reason) == (CALLS[call][1] * FRAME, "stop")
    oracle = recorded()[f"{call}.sound"].clip(-1, 1)
    np.testing.assert_allclose(sound[2 * LAG :], oracle[LAG:-LAG], atol=1e-4)


async def test_a_call_matches_the_oracles_alone_and_in_a_batch(engine, folder):
    assert_as_recorded(folder, "long", await whole(engine, "long"))
    replies = await asyncio.gather(*(whole(engine, call) for call in CALLS))
    for call, reply in zip(CALLS, replies, strict=True):
        assert_as_recorded(folder, call, reply)
    [worker] = (await wait_until_idle(engine)).workers.values()
    assert len(worker.largest_batch) == 4
    assert min(worker.largest_batch.values()) > 1


async def test_live_audio_gives_what_the_whole_gives(engine, folder):
    replies = await asyncio.gather(*(live(engine, "long", piece) for piece in (320, 1280, 3001)))
    for reply in replies:
        assert_as_recorded(folder, "long", reply)


async def test_each_frame_is_answered_before_the_next_is_sent(engine):
    call = await engine.open_call(request_for(outputs=["audio"]))
    chunks = call.chunks()
    for frame in speech("short").reshape(-1, 1280):
        await call.append(clip(frame))
        chunk = await asyncio.wait_for(anext(chunks), 60)
        assert (len(chunk.data), chunk.metadata) == (2 * FRAME, {"sample_rate": 22_050})
    await chunks.aclose()
    await wait_until_idle(engine)


async def test_a_seed_fixes_a_sampled_call_however_it_arrives(engine):
    drawing = {"top_p": 0.95, "repetition_penalty": 1.3}
    first, again, other = await asyncio.gather(
        whole(engine, "long", seed=1, **drawing),
        live(engine, "long", 999, seed=1, **drawing),
        whole(engine, "long", seed=2, **drawing),
    )
    assert first[0] == again[0] != other[0]
    np.testing.assert_allclose(first[1], again[1], atol=1e-4)


async def test_hushing_changes_the_sound_of_its_own_call_alone(engine, folder):
    plain, hushed = await asyncio.gather(
        whole(engine, "long"), whole(engine, "long", hush_between_turns=True)
    )
    assert_as_recorded(folder, "long", plain)
    assert hushed[0] == plain[0]
    assert np.abs(hushed[1] - plain[1]).max() > 0.01


async def test_a_call_can_be_cut_short_or_go_without_sound(engine):
    text, sound, last = await whole(engine, "long", max_output_tokens=5)
    assert (len(sound), last.finish_reason) == (5 * FRAME, "length")
    assert last.usage.prompt_tokens == len(CALLS["long"][0]) + 2
    written, sound, _ = await whole(engine, "long", ["text"], voice="alloy")
    assert text
    assert written.startswith(text)
    assert not len(sound)
    await wait_until_idle(engine)


async def test_a_call_may_last_max_session_s_and_no_longer(engine):
    call = await engine.open_call(request_for(outputs=["audio"]))
    await call.append(clip(np.zeros(30 * 1280, np.int16)))
    chunks = call.chunks()
    for _ in range(30):
        assert (await anext(chunks)).finish_reason is None
    with pytest.raises(RequestError, match="30 items"):
        await call.append(clip(np.zeros(1280, np.int16)))
    with pytest.raises(RequestError) as refusal:
        await anext(chunks)
    assert refusal.value.status == 400
    await wait_until_idle(engine)


SOUND = clip(np.zeros(100, np.int16))


@pytest.mark.parametrize(
    ("request_", "cause"),
    [
        (request_for("Hello"), "none was sent"),
        (request_for(SOUND, voice="Bob"), "Aria"),
        (request_for(SOUND, hush_between_turns=True), "needs audio"),
        (request_for(SOUND, "a" * 5000), "5002 tokens"),
        (request_for(SOUND, raw=[1, 2]), "not token ids"),
        (request_for(clip(np.zeros(48_000, np.int16))), "2.4 s"),
        (request_for(Media("audio", b"not sound")), "audio"),
        (GenerateRequest(messages=[Message("assistant", ["Hi", SOUND])]), "starts afresh"),
    ],
)
async def test_a_bad_request_is_refused_with_its_cause(engine, request_, cause):
    with pytest.raises(RequestError, match=cause) as refusal:
        await read(engine.generate(request_))
    assert refusal.value.status == 400
    await wait_until_idle(engine)


@pytest.mark.gpu
async def test_bfloat16_runs_every_node_as_a_graph(folder):
    """Rounding soon sends a random model its own way, so only the start can be compared."""
    async with engine_for(MODEL, folder, device="cuda", dtype="bfloat16") as engine:
        text, sound, _ = await whole(engine, "short")
        [worker] = (await wait_until_idle(engine)).workers.values()
    assert (text[0], len(sound)) == (recorded_text(folder, "short")[0], 3 * FRAME)
    # Each of the four nodes has three frames, and two have a prompt.
    assert worker.captured_steps == 4 * 3 + 2


async def test_the_nodes_can_run_on_two_workers(folder):
    layout = ["conformer_encoder eartts_talker", "nano_llm audio_codec"]
    resources = {"recurrent_state": {"max_num_slots": 2}, "text_state": {"max_num_slots": 2}}
    async with engine_for(MODEL, folder, layout, resources=resources) as engine:
        replies = await asyncio.gather(whole(engine, "long"), live(engine, "plain", 1280))
        await wait_until_idle(engine)
        # A third call would find no slot, and wait in silence.
        calls = [await engine.open_call(request_for()) for _ in range(2)]
        with pytest.raises(RequestError, match="no room") as refusal:
            await engine.open_call(request_for())
        assert refusal.value.status == 503
        for call in calls:
            call.abort()
        await wait_until_idle(engine)
    for call, reply in zip(("long", "plain"), replies, strict=True):
        assert_as_recorded(folder, call, reply)


@pytest.mark.slow
def test_the_realtime_entry_point_serves_the_shipped_config_behind_a_key():
    command = sys.executable, "-m", "mstar.model.nemotron_duplex.realtime_api"
    with serving("--weights", "tiny", "--api-key", "secret", command=command) as server:
        url = f"ws://127.0.0.1:{server.port}/v1/realtime"
        with pytest.raises(InvalidStatus, match=r"40[13]"):
            connect(url)
        with connect(url, additional_headers={"Authorization": "Bearer secret"}) as socket:
            audio = base64.b64encode(speech("short").tobytes()).decode()
            socket.send(json.dumps({"type": "input_audio_buffer.append", "audio": audio}))
            socket.send(json.dumps({"type": "input_audio_buffer.commit"}))
            events = [json.loads(socket.recv(120))]
            while events[-1]["type"] != "response.done":
                events.append(json.loads(socket.recv(120)))
    deltas = [event["delta"] for event in events if event["type"] == "response.output_audio.delta"]
    # Both ways at the route's 24 kHz.
    assert len(b"".join(map(base64.b64decode, deltas))) == speech("short").nbytes
    assert events[-1]["response"]["status"] == "completed"


async def test_calls_are_recomputed_when_their_caches_run_short(folder):
    """Whole requests are admitted beyond what the caches hold at full length."""
    small = {"page_size": 2, "max_num_pages": 32}
    async with engine_for(
        MODEL, folder, resources={"kv_cache": small, "talker_kv": small}
    ) as engine:
        first = await whole(engine, "plain")
        for reply in first, *await asyncio.gather(*(whole(engine, "plain") for _ in range(8))):
            assert_as_recorded(folder, "plain", reply)
        counters = (await wait_until_idle(engine)).workers[0].counters
    assert counters["recomputes"] > 1
    # Every call opens with the same voice prompt.
    assert counters["prefix_hit_tokens"] > 0
