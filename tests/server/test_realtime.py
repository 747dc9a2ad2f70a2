"""/v1/realtime with a duplex model, and with a recogniser that says how much it heard."""

import asyncio
import io
import json

import numpy as np
import pytest
import soundfile
from openai.types.realtime import SessionCreatedEvent
from websockets.asyncio.client import connect
from websockets.exceptions import InvalidStatus

from mstar.api.realtime import transcription as realtime_transcription
from mstar.api.realtime import turns
from mstar.media.sound import voice_activity
from tests.support.engines import engine_for, wait_until_idle
from tests.support.http import client_of
from tests.support.manual import example, run_python
from tests.support.realtime import bytes_of, of_type, pcm_at, realtime, sound_of
from tests.support.samples import tone
from tests.toys.listener import FRAME, MAX_FRAMES, RATE

PLAIN = {"input": pcm_at(RATE), "output": pcm_at(RATE)}


@pytest.fixture(scope="module")
async def engine():
    limits = {"max_concurrent_requests": 2, "max_call_input_mb": 1}
    async with engine_for("tests.toys.listener:Echo", "tiny", **limits) as engine:
        yield engine


@pytest.fixture(scope="module")
async def port(engine):
    async with client_of(engine, api_key="none") as http:
        yield http.base_url.port


@pytest.fixture
async def call(engine, port):
    async with realtime(port) as call:
        await call.update(type="realtime", audio=PLAIN)
        yield call
    await wait_until_idle(engine)


async def outcome(call):
    return (await call.until("response.done"))[-1]["response"]


async def test_a_response_streams_while_the_model_listens(call):
    SessionCreatedEvent.model_validate(call.created)
    await call.update(instructions="Be brief")
    events = []
    for level in (100, 200):
        await call.say([level] * FRAME)
        events += await call.until("output_audio.delta")
    await call.commit()
    await call.connection.response.create()
    events += await call.until("response.done")
    assert sound_of(events).tolist() == [-100] * FRAME + [-200] * FRAME
    assert [e["type"] for e in events if not e["type"].endswith(("delta", "committed"))] == [
        "response.created",
        "response.output_item.added",
        "conversation.item.added",
        "response.content_part.added",
        "response.output_audio.done",
        "response.output_audio_transcript.done",
        "response.content_part.done",
        "response.output_item.done",
        "conversation.item.done",
        "response.done",
    ]
    response = events[-1]["response"]
    assert response["status"] == "completed"
    assert response["output"][0]["content"] == [{"type": "output_audio", "transcript": "Be brief"}]
    # The response.create after the commit opened nothing.
    await call.send("response.cancel")
    assert "no such response" in (await call.refusal())["message"]


async def test_sound_is_24_khz_by_default_and_has_no_seams(port):
    said = (tone(0.5, 24_000) * 32767).round()
    async with realtime(port) as call:
        await call.say(said, piece=473)
        await call.commit()
        heard = sound_of(await call.until("response.done"))
    np.testing.assert_allclose(heard[500:-500], -said[500:-500], atol=8)


@pytest.mark.parametrize(("name", "law"), [("audio/pcmu", "ULAW"), ("audio/pcma", "ALAW")])
async def test_telephone_formats(call, name, law):
    def encode(samples):
        soundfile.write(file := io.BytesIO(), samples, RATE, law, format="RAW")
        return file.getvalue()

    await call.update(audio={side: {"format": {"type": name}} for side in PLAIN})
    said = encode(tone(0.1, RATE, 437) + 0.001)
    await call.say(said)
    await call.commit()
    heard = np.frombuffer(bytes_of(await call.until("response.done")), np.uint8)
    # Both laws keep the sign in the top bit.
    assert (heard ^ 0x80).tobytes() == said


async def test_a_session_gives_text_alone_and_takes_the_models_options(call):
    session = await call.update(model_kwargs={"times": 2})
    assert await call.update(**session) == session
    await call.say([1] * FRAME)
    await call.commit()
    assert len(sound_of(await call.until("response.done"))) == 2 * FRAME
    await call.update(output_modalities=["text"], instructions="Hi")
    await call.say([1] * FRAME)
    await call.commit()
    events = await call.until("response.done")
    assert (of_type(events, "output_text.done")[0]["text"], bytes_of(events)) == ("Hi", b"")


async def test_a_cancel_ends_the_call_and_the_next_sound_opens_another(engine, call):
    await call.connection.response.create()
    await call.until("response.created")
    await call.send("session.update", session={"instructions": "Louder"})
    assert "while a call is open" in (await call.refusal())["message"]
    await call.connection.response.cancel()
    assert (await outcome(call))["status"] == "cancelled"
    await wait_until_idle(engine)
    await call.say([3] * FRAME)
    assert sound_of(await call.until("output_audio.delta")).tolist() == [-3] * FRAME


@pytest.mark.parametrize(
    ("frames", "cause"), [(MAX_FRAMES + 1, "max_items"), (2**20 // FRAME, "max_call_input_mb")]
)
async def test_a_limit_fails_the_response_and_later_sound_revives_nothing(call, frames, cause):
    await call.say(np.zeros(frames * FRAME))
    await call.say([1] * 3 * FRAME, piece=FRAME)
    error = await call.refusal()
    assert (error["code"], cause in error["message"]) == ("400", True)
    assert (await outcome(call))["status_details"] == {"type": "failed", "error": error}
    assert "sound is dropped" in (await call.next())["error"]["message"]
    await call.connection.response.create()
    await call.say([2] * FRAME)
    assert sound_of(await call.until("output_audio.delta")).tolist() == [-2] * FRAME


async def test_the_length_limit_leaves_the_response_incomplete(call):
    await call.update(max_output_tokens=2)
    await call.say([1] * 3 * FRAME)
    await call.commit()
    assert (await outcome(call))["status_details"]["reason"] == "max_output_tokens"


async def test_past_the_cap_a_call_gets_one_503_and_may_try_again(engine, port, call):
    async with realtime(port) as first, realtime(port) as second:
        for other in (first, second):
            await other.connection.response.create()
            await other.until("response.created")
        await call.say([1] * 3 * FRAME, piece=FRAME)
        assert (await call.refusal())["code"] == "503"
    await wait_until_idle(engine)
    await call.connection.response.create()
    assert (await call.next())["type"] == "response.created"


async def test_the_manuals_example_runs(port, tmp_path):
    soundfile.write(tmp_path / "speech.wav", tone(0.5), 16_000)
    code = example("guides/live.md", "Speech to speech").replace(
        "localhost:8000", f"127.0.0.1:{port}"
    )
    await run_python(code, cwd=tmp_path)
    assert (tmp_path / "reply.pcm").stat().st_size == 24_000


def update(**session):
    return {"type": "session.update", "session": session}


def heard_with(**fields):
    return update(audio={"input": fields})


async def test_a_bad_event_is_refused_and_the_session_goes_on(call):
    for event, cause in [
        ({"type": "conversation.item.create"}, "no events of type"),
        ({"type": "input_audio_buffer.clear"}, "no events of type"),
        ({"type": "input_audio_buffer.commit"}, "empty"),
        ({"type": "input_audio_buffer.append"}, "base64"),
        ({"type": "input_audio_buffer.append", "audio": "!"}, "base64"),
        ({"type": "input_audio_buffer.append", "audio": "AA=="}, "whole 16-bit"),
        ({"type": "response.create", "response": {"instructions": "Hi"}}, "session.update"),
        ({"type": "session.update"}, "must be an object"),
        (update(type="transcription"), "does not transcribe"),
        (update(instruction="Hi"), "did you mean 'instructions'"),
        (update(tools=[{"type": "function"}]), "tools"),
        (update(model_kwargs={"time": 2}), "did you mean 'times'"),
        (update(max_output_tokens=2, model_kwargs={"max_output_tokens": 1}), "disagree"),
        (update(tracing={"metadata": {"model_kwargs": {"time": 2}}}), "did you mean 'times'"),
        (update(prompt={"id": "a"}), "keeps no prompts"),
        (update(audio={"output": {"speed": 1.5}}), "speed"),
        (heard_with(format={"type": "audio/pcmu", "rate": 16_000}), "has the rate 8000"),
        (heard_with(transcription={"model": "whisper-1"}), "for transcription sessions"),
        (heard_with(turn_detection={"type": "server_vad", "threshold": 2}), "threshold"),
        (heard_with(turn_detection={"type": "server_vad", "create_response": False}), "decides"),
    ]:
        await call.connection.send_raw(json.dumps(event | {"event_id": "e"}))
        error = (await call.next())["error"]
        assert (error["event_id"], cause in error["message"]) == ("e", True), error
    await call.connection.send_raw(b"\xff")
    assert "not a JSON object" in (await call.refusal())["message"]
    await call.update(audio={"input": {"turn_detection": {"type": "semantic_vad"}}})
    await call.say([1] * FRAME)
    assert sound_of(await call.until("output_audio.delta")).tolist() == [-1] * FRAME


async def test_the_handshake_checks_the_key_and_the_intent(engine, port, monkeypatch):
    url, options = f"ws://127.0.0.1:{port}/v1/realtime", {"proxy": None}
    with pytest.raises(InvalidStatus, match="401"):
        await connect(url, **options)
    options["additional_headers"] = {"Authorization": "Bearer none"}
    async with connect(url, subprotocols=["realtime"], **options) as socket:
        assert socket.subprotocol == "realtime"
    for query, status in {"?intent=talk": "400", "?intent=transcription": "404"}.items():
        with pytest.raises(InvalidStatus, match=status):
            await connect(url + query, **options)
    monkeypatch.setattr(engine.model, "client_streams", ())
    with pytest.raises(InvalidStatus, match="404"):
        await connect(url, **options)


async def test_a_server_that_stops_lets_an_open_call_finish(engine):
    stop = asyncio.Event()

    async def serve(started):
        async with client_of(engine) as http:
            started.set_result(http.base_url.port)
            await stop.wait()

    serving = asyncio.create_task(serve(started := asyncio.Future()))
    async with realtime(await started) as call, realtime(await started) as idle:
        await call.update(audio=PLAIN)
        await call.say([1] * FRAME)
        await call.until("output_audio.delta")
        stop.set()
        with pytest.raises(OSError):  # noqa: PT011, PT012
            while True:
                (await asyncio.open_connection("127.0.0.1", await started))[1].close()
                await asyncio.sleep(0.05)
        await idle.connection.response.create()
        assert "shutting down" in (await idle.refusal())["message"]
        await call.say([2] * FRAME)
        await call.commit()
        assert sound_of(await call.until("response.done")).tolist() == [-2] * FRAME
        await serving


class Loudness:
    """Stands in for Silero, so that any loud sound is speech."""

    def hear(self, frames):
        return (np.abs(frames).mean(axis=1) > 0.1).astype(np.float32)


def turn(speech_ms, silence_ms, rate=16_000):
    return np.repeat([10_000, 0], [speech_ms * rate // 1000, silence_ms * rate // 1000])


async def test_a_duplex_session_tells_of_speech_when_asked(call, monkeypatch):
    monkeypatch.setattr(turns, "VoiceActivity", Loudness)
    await call.update(audio={"input": {"turn_detection": {"type": "server_vad"}}})
    await call.say(said := turn(320, 1280, RATE))
    await call.commit()
    events = await call.until("response.done")
    assert of_type(events, "speech_stopped")[0]["audio_end_ms"] == 320 + 512
    assert sound_of(events).tolist() == (-said).tolist()


@pytest.fixture(scope="module")
async def recogniser():
    async with (
        engine_for("tests.toys.listener:Counter", "tiny") as engine,
        client_of(engine) as http,
    ):
        yield http.base_url.port


@pytest.fixture
async def dictation(recogniser, monkeypatch):
    monkeypatch.setattr(turns, "VoiceActivity", Loudness)
    # These turns are constant levels, which the gain for faint speech would remove as an offset.
    monkeypatch.setattr(turns, "_LEAST_PEAK", 0)
    async with realtime(recogniser) as call:
        await call.update(audio={"input": pcm_at(16_000)})
        yield call


async def transcripts(call, count=1):
    events = await call.until("transcription.completed", count)
    return [event["transcript"] for event in of_type(events, "transcription.completed")]


@pytest.mark.parametrize("piece", [None, 320, 7001])
async def test_turns_are_cut_at_their_pauses_however_the_sound_arrives(dictation, piece):
    lengths = [320 * n for n in range(1, 7)]
    await dictation.say(np.concatenate([turn(0, 640), *(turn(n, 960) for n in lengths)]), piece)
    events = await dictation.until("transcription.completed", len(lengths))
    started, stopped, committed, completed = (
        of_type(events, kind) for kind in ("started", "stopped", "committed", "completed")
    )
    onsets = 640 + np.cumsum([0, *lengths[:-1]]) + 960 * np.arange(len(lengths))
    assert [e["audio_start_ms"] for e in started] == (onsets - 300).tolist()
    assert [e["audio_end_ms"] for e in stopped] == (onsets + lengths + 512).tolist()
    assert [e["transcript"] for e in completed] == [f"{n} ms in {n + 812}" for n in lengths]
    ids = [event["item_id"] for event in started]
    assert all([e["item_id"] for e in kind] == ids for kind in (stopped, committed, completed))
    assert [event["previous_item_id"] for event in committed] == [None, *ids[:-1]]


async def test_a_commit_or_a_clear_cuts_a_turn_short(dictation):
    await dictation.say(turn(640, 0))
    [started] = await dictation.until("speech_started")
    await dictation.commit()
    events = await dictation.until("transcription.completed")
    assert (events[-1]["item_id"], events[-1]["transcript"]) == (
        started["item_id"],
        "640 ms in 640",
    )
    await dictation.say(turn(640, 0))
    await dictation.connection.input_audio_buffer.clear()
    await dictation.say(turn(320, 640))
    assert await transcripts(dictation) == ["320 ms in 832"]


async def test_silence_does_not_pile_up_and_endless_speech_loses_nothing(dictation):
    await dictation.say(turn(0, 64_000))
    await dictation.commit()
    assert await transcripts(dictation) == ["0 ms in 31000"]
    await dictation.say(turn(32_000, 640))
    assert await transcripts(dictation, 2) == ["29984 ms in 29984", "2016 ms in 2528"]


async def test_without_detection_only_a_commit_ends_a_turn(dictation, monkeypatch):
    monkeypatch.setattr(realtime_transcription, "MAX_TURN_BYTES", 2**20)
    session = await dictation.update(audio={"input": {"turn_detection": None}})
    assert session["audio"]["input"]["turn_detection"] is None
    await dictation.say(turn(320, 960))
    await dictation.say(np.zeros(2**19))
    assert "commit it sooner" in (await dictation.next())["error"]["message"]
    await dictation.update(audio={"input": pcm_at(8000)})
    await dictation.say(turn(0, 720, 8000))
    await dictation.commit()
    assert await transcripts(dictation) == ["320 ms in 2000"]


async def test_a_server_without_the_detectors_weights_says_so(recogniser, monkeypatch):
    monkeypatch.setattr(voice_activity.importlib.util, "find_spec", lambda _: None)
    voice_activity._load_weights.cache_clear()
    async with realtime(recogniser, intent="transcription") as call:
        await call.say([0] * 100)
        assert "silero-vad" in (await call.refusal())["message"]
