"""Speech, images, spoken chat, realtime and tensors through Dynamo's own frontends."""

import asyncio
import base64
import contextlib
import functools
import io
import json
import re
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import openai
import pytest
import soundfile
import tritonclient.grpc as grpc
from PIL import Image
from tritonclient.utils import InferenceServerException

from tests.integrations import ordinary_files
from tests.support.dynamo import dynamo_frontend
from tests.support.files import file_server
from tests.support.metrics import Scrape
from tests.support.namespace import isolated
from tests.support.realtime import of_type, pcm_at, realtime, sound_of
from tests.support.samples import b64, circle, encoded, recording, tone
from tests.support.servers import assert_work_stops, free_port
from tests.support.triton import Stream, arrays, tensors
from tests.toys.listener import MAX_FRAMES, RATE
from tests.toys.studio import FRAME, SAMPLE_RATE

pytestmark = pytest.mark.slow

HELLO = [{"role": "user", "content": "Hello there"}]


def toy_worker(dynamo, folder, name, module="studio", **keys):
    config = folder / f"{name}.yaml"
    model = f"tests.toys.{module}:{name.title()}"
    config.write_text(json.dumps({"model": model, "weights": "tiny"} | keys))
    return dynamo.worker(name, "--config", config, "--enable-metrics")


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    configs = tmp_path_factory.mktemp("configs")
    limits = {"max_concurrent_requests": 1, "max_call_input_mb": 1}
    with (
        dynamo_frontend(tmp_path_factory.mktemp("discovery")) as dynamo,
        toy_worker(dynamo, configs, "studio") as studio,
        toy_worker(dynamo, configs, "echo", "listener", **limits) as echo,
    ):
        dynamo.wait_until_listed("studio", studio)
        dynamo.wait_until_listed("echo", echo)
        # A model is listed with its first surface, and the others follow.
        for route, body in {
            "chat/completions": {"messages": HELLO, "max_tokens": 1},
            "audio/speech": {"input": "Hi", "max_new_tokens": 1},
            "images/generations": {"prompt": "Hi"},
        }.items():
            ask = functools.partial(
                dynamo.http.post, f"/v1/{route}", json={"model": "studio"} | body
            )
            studio.wait_for(lambda ask=ask: ask().status_code not in (404, 503), 30)
        yield dynamo, studio, echo
    assert (studio.process.returncode, echo.process.returncode) == (0, 0)


@pytest.fixture
def post(deployment):
    return lambda route, **body: deployment[0].http.post(route, json={"model": "studio"} | body)


@pytest.fixture
def client(deployment):
    url = f"{deployment[0].frontend.url}/v1"
    with openai.OpenAI(base_url=url, api_key="none", max_retries=0) as client:
        yield client


def test_speech_is_one_file_in_the_chosen_voice_and_format(client):
    def speak(**options):
        file = client.audio.speech.create(model="studio", input="Hi", **options).content
        return soundfile.read(io.BytesIO(file))

    samples, rate = speak(voice="high", response_format="wav", extra_body={"max_new_tokens": 5})
    assert (rate, len(samples)) == (SAMPLE_RATE, 5 * FRAME)
    np.testing.assert_allclose(samples, 0.5, atol=1e-4)
    samples, _ = speak(voice="alloy", response_format="flac", extra_body={"max_output_tokens": 2})
    np.testing.assert_allclose(samples, np.full(2 * FRAME, 0.25), atol=1e-4)


def test_speech_that_asks_for_events_comes_as_audio_and_says_so(post):
    plain, asking = (
        post(SPEECH, input="Hi", max_new_tokens=3, **more)
        for more in ({}, {"stream_format": "sse"})
    )
    assert (asking.headers["content-type"], asking.content) == ("audio/wav", plain.content)


def test_speech_streams_and_a_disconnect_stops_it(deployment):
    dynamo, studio, _ = deployment
    body = {"model": "studio", "input": "Hi", "response_format": "wav", "max_new_tokens": 10**6}
    with dynamo.http.stream("POST", "/v1/audio/speech", json=body) as response:
        start = next(response.iter_bytes(44 + 4 * FRAME))
    assert (start[:4], start[44:]) == (b"RIFF", (8192).to_bytes(2, "little") * 2 * FRAME)
    assert_work_stops(studio)


def test_speech_that_the_engine_cuts_never_looks_whole(post):
    with pytest.raises(httpx.RemoteProtocolError):
        post(SPEECH, input="Hi", response_format="wav", runaway=True)
    assert post(SPEECH, input="Hi", response_format="flac", runaway=True).status_code == 500
    assert post(SPEECH, input="Still here").status_code == 200


def pictures(reply):
    return [
        np.array(Image.open(io.BytesIO(base64.b64decode(d["b64_json"])))) for d in reply["data"]
    ]


def test_images_follow_size_count_and_seed(client, post):
    made = client.images.generate(
        model="studio", prompt="A cat", n=2, size="12x10", extra_body={"seed": 4}
    )
    first, second = pictures(made.model_dump())
    assert first.shape == second.shape == (10, 12, 3)
    assert not np.array_equal(first, second)
    again = post("/v1/images/generations", prompt="A cat", size="12x10", nvext={"seed": 5})
    np.testing.assert_array_equal(pictures(again.json()), [second])


def test_an_edit_starts_from_the_reference(post):
    source = f"data:image/png;base64,{b64(encoded(circle('red', (30, 20))))}"
    [edited] = pictures(post("/v1/images/edits", prompt="Darker", input_reference=source).json())
    assert edited.shape == (20, 30, 3)
    assert edited[10, 15, 0] > 120 > edited[10, 15, 1]


def test_chat_hears_audio(client):
    sound = {"data": b64(recording(tone(0.5))), "format": "wav"}
    content = [{"type": "input_audio", "input_audio": sound}, {"type": "text", "text": "What?"}]
    reply = client.chat.completions.create(
        model="studio", messages=[{"role": "user", "content": content}]
    )
    assert reply.choices[0].message.content == "4000 samples, What?"
    assert reply.usage.prompt_tokens == 1


def test_chat_speaks_in_content_parts(post):
    asked = {"messages": HELLO, "modalities": ["text", "audio"]}
    whole = post("/v1/chat/completions", **asked, audio={"voice": "high", "format": "wav"}).json()
    text, speech = whole["choices"][0]["message"]["content"]
    file = base64.b64decode(speech["audio_url"]["url"].removeprefix("data:audio/wav;base64,"))
    samples, _ = soundfile.read(io.BytesIO(file), dtype="int16")
    assert (text["text"], whole["usage"]["prompt_tokens"]) == ("Hello there", 2)
    assert samples.tolist() == [16384] * 3 * FRAME

    voice = {"voice": "high", "format": "pcm16"}
    lines = post("/v1/chat/completions", **asked, audio=voice, stream=True).text.splitlines()
    events = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
    first, *parts = [event["choices"][0]["delta"]["content"] for event in events]
    urls = [part[0]["audio_url"]["url"] for part in parts if part]
    pcm = [base64.b64decode(url.removeprefix("data:audio/pcm;rate=8000;base64,")) for url in urls]
    assert (first, len(pcm), b"".join(pcm)) == ("Hello there", 3, samples.tobytes())


SPEECH, IMAGES, CHAT = "/v1/audio/speech", "/v1/images/generations", "/v1/chat/completions"
VALID = {SPEECH: {"input": "Hi"}, IMAGES: {"prompt": "A cat"}, CHAT: {"messages": HELLO}}


@pytest.mark.parametrize(
    ("route", "body", "cause"),
    [
        (SPEECH, {"voice": "hihg"}, "did you mean 'high'"),
        (SPEECH, {"sead": 1}, "did you mean 'seed'"),
        (SPEECH, {"ref_text": "Hi"}, "ref_text"),
        (SPEECH, {"nvext": {"cfg_scale": 2}}, "cfg_scale"),
        (SPEECH, {"data_source": "url"}, "data_source"),
        (IMAGES, {"response_format": "url"}, "response_format"),
        (IMAGES, {"quality": "hd"}, "quality"),
        (IMAGES, {"style": "vivid"}, "style"),
        (IMAGES, {"nvext": {"negative_prompt": "dogs"}}, "negative_prompt"),
        (IMAGES, {"input_reference": f"data:image/png;base64,{b64(b'junk')}"}, "is not one of"),
        (CHAT, {"temperature": 0.5}, "temperature"),
        (CHAT, {"modalities": ["audio"], "audio": {"voice": "low", "format": "mp3"}}, "format"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_honoured_gets_a_400_with_the_cause(post, route, body, cause):
    response = post(route, **VALID[route] | body)
    assert (response.status_code, cause in response.text) == (400, True), response.text


@pytest.mark.parametrize("status", [429, 500, 503])
def test_failures_keep_their_status(post, status):
    failing = {"fail_with": status}
    for route, body in {
        SPEECH: failing,
        IMAGES: failing,
        CHAT: {"mm_processor_kwargs": failing},
    }.items():
        assert post(route, **VALID[route] | body).status_code == status, route
    assert post(SPEECH, input="Still here").status_code == 200


def test_a_fault_in_the_worker_fails_its_request_alone(post):
    def draw(width):
        return post(IMAGES, prompt="Hi", size=f"{width}x6", poisoned=width == 9)

    with ThreadPoolExecutor(3) as pool:
        narrow, poisoned, wide = pool.map(draw, (8, 9, 10))
    assert poisoned.status_code == 500
    assert [pictures(reply.json())[0].shape[1] for reply in (narrow, wide)] == [8, 10]


def test_a_reader_that_pauses_gets_all_the_speech(deployment):
    body = {"model": "studio", "input": "Hi", "response_format": "wav", "max_new_tokens": 40}
    with deployment[0].http.stream("POST", SPEECH, json=body) as response:
        time.sleep(0.6)
        assert response.read()[44:] == (8192).to_bytes(2, "little") * 40 * FRAME


def test_large_media_reach_the_worker_or_get_a_size_error(post):
    """By default the hop to the worker carries 32 MiB, though the frontend takes 45."""
    large = encoded(Image.new("RGB", (8, 6)), "BMP") + bytes(26 << 20)
    assert pictures(edit(post, large).json())[0].shape == (6, 8, 3)
    assert edit(post, large + bytes(10 << 20)).status_code == 413


async def test_a_private_url_is_not_fetched(post):
    async with file_server(encoded(circle())) as files:
        source = f"http://127.0.0.1:{files.port}/file"
        ask = functools.partial(post, "/v1/images/edits", prompt="Hi", input_reference=source)
        reply = await asyncio.to_thread(ask)
    assert (reply.status_code, "not public" in reply.text, files.asked) == (400, True, [])


def test_metrics_are_on_the_system_port(deployment, post):
    def spoken():
        text = httpx.get(f"{deployment[1].url}/metrics").text
        assert "dynamo_component_" in text
        return Scrape(text)("requests_total", output_modalities="audio", outcome="success")

    before = spoken()
    post(SPEECH, input="Hi").raise_for_status()
    assert spoken() == before + 1


PCM = pcm_at(RATE)
# Dynamo's frontend wants each of these fields.
PLAIN = {"input": PCM, "output": PCM | {"speed": 1, "voice": "alloy"}}
VAD = {"type": "server_vad", "threshold": 0.5, "prefix_padding_ms": 300, "silence_duration_ms": 500}


@contextlib.asynccontextmanager
async def session(deployment, **settings):
    async with realtime(deployment[0].frontend.port) as call:
        await call.update(**settings)
        yield call


def duplex(deployment, **settings):
    return session(deployment, type="realtime", model="echo", **settings)


async def status_of(call):
    return (await call.until("response.done"))[-1]["response"]["status"]


async def test_a_duplex_model_answers_while_it_listens(deployment):
    async with duplex(deployment, audio=PLAIN, instructions="Hi") as call:
        for level in (100, 200):
            await call.say([level] * 80)
            assert sound_of(await call.until("audio.delta")).tolist() == [-level] * 80
        await call.commit()
        response = (await call.until("response.done"))[-1]["response"]
        assert response["status"] == "completed"
        assert response["output"][0]["content"][0]["transcript"] == "Hi"
        await call.say([1] * 80)
        await call.send("response.cancel")
        assert await status_of(call) == "cancelled"


async def test_realtime_audio_is_24_khz_unless_the_session_says_otherwise(deployment):
    async with duplex(deployment) as call:
        await call.say(said := (tone(0.5, 24_000) * 32767).round(), piece=473)
        await call.commit()
        heard = sound_of(await call.until("response.done"))
    np.testing.assert_allclose(heard[500:-500], -said[500:-500], atol=8)


async def test_each_limit_ends_a_call_with_its_status(deployment):
    async with duplex(deployment, audio=PLAIN) as call:
        for samples, cause in [(80 * MAX_FRAMES + 80, "max_items"), (2**19, "max_call_input_mb")]:
            await call.send("response.create")
            await call.say(np.zeros(samples))
            error = await call.refusal()
            assert (error["code"], cause in error["message"]) == ("400", True)
            assert await status_of(call) == "failed"
        async with duplex(deployment) as other:
            await other.send("response.create")
            await other.until("response.created")
            await call.send("response.create")
            assert (await call.refusal())["code"] == "503"

    def open_calls():
        return Scrape(httpx.get(f"{deployment[2].url}/metrics").text)("requests_in_flight")

    deployment[2].wait_for(lambda: open_calls() == 0, 30)


async def test_a_recogniser_transcribes_each_turn_and_survives_bad_events(deployment):
    heard = PCM | {"transcription": {"model": "studio", "prompt": "Names"}}
    async with session(deployment, type="transcription", audio={"input": heard}) as call:
        await call.send("input_audio_buffer.commit", event_id="early")
        error = await call.refusal()
        assert (error["event_id"], "empty" in error["message"]) == ("early", True)
        detection = heard | {"turn_detection": {"type": "semantic_vad", "eagerness": "low"}}
        await call.send(
            "session.update", session={"type": "transcription", "audio": {"input": detection}}
        )
        assert "turn_detection" in (await call.refusal())["message"]
        for pieces in (2, 1):
            await call.say([5] * 300 * pieces, piece=300)
            await call.commit()
            *_, delta, done = await call.until("transcription.completed")
            assert delta["delta"] == done["transcript"] == f"{300 * pieces} samples, Names"
        await call.say([5] * 6 * SAMPLE_RATE)
        await call.commit()
        assert "longer than" in (await call.until("transcription.failed"))[-1]["error"]["message"]


async def test_the_server_finds_the_turns(deployment, clips):
    heard = pcm_at(16_000) | {"transcription": {"model": "studio"}, "turn_detection": VAD}
    speech, _ = soundfile.read(clips[0][0], dtype="int16")
    async with session(deployment, type="transcription", audio={"input": heard}) as call:
        await call.say(np.tile(np.pad(speech, (0, 16_000)), 2), piece=1600)
        events = await call.until("transcription.completed", 2)
    turns = zip(*(of_type(events, e) for e in ("started", "stopped", "completed")), strict=True)
    for started, stopped, completed in turns:
        length_ms = stopped["audio_end_ms"] - started["audio_start_ms"]
        assert completed["transcript"] == f"{length_ms * SAMPLE_RATE // 1000} samples"


@isolated
def test_actions_travel_as_tensors(tmp_path):
    """Dynamo's KServe frontend listens on every interface."""
    flags = ["--kserve-grpc-server", "--grpc-metrics-port", str(free_port())]
    (discovery := tmp_path / "discovery").mkdir()
    with (
        dynamo_frontend(discovery, *flags) as dynamo,
        toy_worker(dynamo, tmp_path, "studio") as studio,
        toy_worker(dynamo, tmp_path, "robot") as robot,
        grpc.InferenceServerClient(f"127.0.0.1:{dynamo.frontend.port}") as client,
    ):

        def metadata():
            with contextlib.suppress(InferenceServerException):
                return client.get_model_metadata("robot")

        robot.wait_for(lambda: "Registered" in robot.log() and "Registered" in studio.log())
        dynamo.frontend.wait_for(
            lambda: len(re.findall("Committed.*tensor", dynamo.frontend.log())) == 2, 30
        )
        forms = {
            t.name: (t.datatype, t.shape) for t in dynamo.frontend.wait_for(metadata, 30).inputs
        }
        assert forms["robot_state"] == ("FP32", [-1, -1])

        state = np.float32([[1, 2, 3], [4, 5, 6]])
        asked = {"robot_state": state, "image_pixels": np.full((1, 4, 5, 3), 200, np.uint8)}
        asked["output_modalities"] = ["text", "image", "action"]

        def attempt():
            try:
                return client.infer("studio", tensors(**asked), parameters={"max_tokens": 2})
            except InferenceServerException as error:
                # The frontend finds a surface's card a moment before its endpoint.
                if error.status() != "StatusCode.UNAVAILABLE":
                    raise

        reply = arrays(dynamo.frontend.wait_for(attempt, 30))
        np.testing.assert_array_equal(reply["action_output"], [2 * state, 4 * state])
        assert reply["text_output"].tolist() == [b"5x4 picture"]
        assert (reply["image_output"].shape, reply["image_output"].min() >= 100) == (
            (1, 4, 5, 3),
            True,
        )

        for wrong, cause in [
            ({"state": state}, "unknown input 'state'"),
            ({"robot_state": state[0]}, "robot_state"),
        ]:
            with pytest.raises(InferenceServerException, match=cause):
                client.infer("studio", tensors(**wrong))

        stream = Stream(client)
        stream.send("robot", {"robot_state": state, "stream": True})
        steps = [stream.receive().as_numpy("action_output") for _ in range(3)]
        np.testing.assert_array_equal(steps, [[2 * state], [4 * state], [8 * state]])


def edit(post, file):
    return post("/v1/images/edits", prompt="Hi", input_reference=f"data:;base64,{b64(file)}")


def hear(post, file):
    part = {"type": "input_audio", "input_audio": {"data": b64(file), "format": "wav"}}
    return post(CHAT, messages=[{"role": "user", "content": [part]}])


def heard(post, file):
    return hear(post, file).json()["choices"][0]["message"]["content"]


def test_photos_arrive_upright_and_on_white(post):
    ordinary_files.check_photos(lambda file: pictures(edit(post, file).json())[0])


def test_recordings_of_every_format_are_heard(post):
    ordinary_files.check_recordings(functools.partial(heard, post))


def test_a_wav_has_one_header_and_is_accepted_as_input(post):
    wav = post(SPEECH, input="Hi").content
    assert (wav.count(b"RIFF"), int.from_bytes(wav[40:44], "little")) == (1, 2**32 - 1)
    assert heard(post, wav) == f"{3 * FRAME} samples"
    # At another speed the frontend takes no stream, so the header can state the size.
    wav = post(SPEECH, input="Hi", speed=0.5).content
    assert (wav.count(b"RIFF"), int.from_bytes(wav[40:44], "little")) == (1, len(wav) - 44)


def test_oversized_input_and_local_paths_are_refused(post, tmp_path):
    def refused(response):
        assert response.status_code == 400, response.text
        return response.text

    ask = {"image": edit, "audio": hear}
    ordinary_files.check_oversized_files(lambda kind, file: refused(ask[kind](post, file)))
    assert "recursion limit" in refused(post(SPEECH, input="Hi", seed=ordinary_files.DEEP))
    (path := tmp_path / "own.png").write_bytes(encoded(circle()))
    for source in (str(path), path.as_uri()):
        assert "data: URL" in refused(post("/v1/images/edits", prompt="Hi", input_reference=source))
