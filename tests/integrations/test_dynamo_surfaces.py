"""Speech, images, spoken chat, realtime and tensors through Dynamo's own frontends."""

import base64
import contextlib
import functools
import io
import json
import re

import httpx
import numpy as np
import openai
import pytest
import soundfile
import tritonclient.grpc as grpc
from PIL import Image
from tritonclient.utils import InferenceServerException
from websockets.sync.client import connect

from tests.support.dynamo import dynamo_frontend
from tests.support.metrics import Scrape
from tests.support.namespace import isolated
from tests.support.samples import b64, circle, encoded, recording, tone
from tests.support.servers import assert_work_stops, free_port
from tests.support.triton import Stream, arrays, tensors
from tests.toys.studio import FRAME, SAMPLE_RATE

pytestmark = pytest.mark.slow

HELLO = [{"role": "user", "content": "Hello there"}]


def toy_worker(dynamo, folder, name):
    config = folder / f"{name}.yaml"
    config.write_text(f"model: tests.toys.studio:{name.title()}\nweights: tiny\n")
    return dynamo.worker(name, "--config", config, "--enable-metrics")


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    configs = tmp_path_factory.mktemp("configs")
    with (
        dynamo_frontend(tmp_path_factory.mktemp("discovery")) as dynamo,
        toy_worker(dynamo, configs, "studio") as studio,
        toy_worker(dynamo, configs, "mirror") as mirror,
    ):
        dynamo.wait_until_listed("studio", studio)
        dynamo.wait_until_listed("mirror", mirror)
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
        yield dynamo, studio, mirror
    assert (studio.process.returncode, mirror.process.returncode) == (0, 0)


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


def test_speech_streams_and_a_disconnect_stops_it(deployment):
    dynamo, studio, _ = deployment
    body = {"model": "studio", "input": "Hi", "response_format": "wav", "max_new_tokens": 10**6}
    with dynamo.http.stream("POST", "/v1/audio/speech", json=body) as response:
        start = next(response.iter_bytes(44 + 4 * FRAME))
    assert (start[:4], start[44:]) == (b"RIFF", (8192).to_bytes(2, "little") * 2 * FRAME)
    assert_work_stops(studio)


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
        (SPEECH, {"instructions": "Softly"}, "no instructions"),
        (SPEECH, {"stream_format": "sse"}, "sse"),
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


def test_metrics_are_on_the_system_port(deployment, post):
    def spoken():
        text = httpx.get(f"{deployment[1].url}/metrics").text
        assert "dynamo_component_" in text
        return Scrape(text)("requests_total", output_modalities="audio", outcome="success")

    before = spoken()
    post(SPEECH, input="Hi").raise_for_status()
    assert spoken() == before + 1


class Call:
    def __init__(self, socket):
        self._socket = socket

    def send(self, kind, **fields):
        self._socket.send(json.dumps({"type": kind, **fields}))

    def say(self, samples):
        self.send("input_audio_buffer.append", audio=b64(np.asarray(samples, "<i2").tobytes()))

    def until(self, ending):
        events = [json.loads(self._socket.recv(60))]
        while not events[-1]["type"].endswith(ending):
            assert events[-1]["type"] != "error", events
            events.append(json.loads(self._socket.recv(60)))
        return events


@contextlib.contextmanager
def realtime(dynamo, **session):
    with connect(f"ws://127.0.0.1:{dynamo.frontend.port}/v1/realtime") as socket:
        call = Call(socket)
        call.send("session.update", session=session)
        call.until("session.updated")
        yield call


def sound_of(events):
    deltas = [e["delta"] for e in events if e["type"] == "response.output_audio.delta"]
    return np.frombuffer(b"".join(map(base64.b64decode, deltas)), "<i2")


PCM = {"format": {"type": "audio/pcm", "rate": SAMPLE_RATE}}


def test_a_duplex_model_answers_while_it_listens(deployment):
    audio = {"input": PCM, "output": PCM | {"speed": 1, "voice": "alloy"}}
    with realtime(deployment[0], type="realtime", model="mirror", audio=audio) as call:
        for level in (100, 200):
            call.say([level] * 80)
            assert sound_of(call.until("audio.delta")).tolist() == [-level] * 80
        call.send("input_audio_buffer.commit")
        assert call.until("response.done")[-1]["response"]["status"] == "completed"
        call.say([1] * 80)
        call.send("response.cancel")
        assert call.until("response.done")[-1]["response"]["status"] == "cancelled"


def test_realtime_audio_is_24_khz_unless_the_session_says_otherwise(deployment):
    with realtime(deployment[0], type="realtime", model="mirror") as call:
        said = (tone(0.5, 24_000) * 32767).round()
        call.say(said)
        call.send("input_audio_buffer.commit")
        heard = sound_of(call.until("response.done"))
    np.testing.assert_allclose(heard[1000:-1000], -said[1000:-1000], atol=100)


def test_a_recogniser_transcribes_each_turn_and_survives_bad_events(deployment):
    heard = PCM | {"transcription": {"model": "studio", "prompt": "Names"}}
    with realtime(deployment[0], type="transcription", audio={"input": heard}) as call:
        call.send("input_audio_buffer.commit", event_id="early")
        [refusal] = call.until("error")
        assert (refusal["error"]["event_id"], "empty" in refusal["error"]["message"]) == (
            "early",
            True,
        )
        detection = {
            "input": heard | {"turn_detection": {"type": "semantic_vad", "eagerness": "low"}}
        }
        call.send("session.update", session={"type": "transcription", "audio": detection})
        assert "turn_detection" in call.until("error")[0]["error"]["message"]
        for pieces in (2, 1):
            for _ in range(pieces):
                call.say([5] * 300)
            call.send("input_audio_buffer.commit")
            _, delta, done = call.until("transcription.completed")
            assert delta["delta"] == done["transcript"] == f"{300 * pieces} samples, Names"
        call.say([5] * 6 * SAMPLE_RATE)
        call.send("input_audio_buffer.commit")
        assert "longer than" in call.until("transcription.failed")[-1]["error"]["message"]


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
        reply = arrays(client.infer("studio", tensors(**asked), parameters={"max_tokens": 2}))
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
