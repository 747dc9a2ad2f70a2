"""Sound, pictures, video, arrays and live calls through the real `tritonserver`."""

import base64
import io
import json
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest
import soundfile
from PIL import Image
from tritonclient.utils import InferenceServerException

from tests.integrations import ordinary_files
from tests.support.samples import b64, recording, tone
from tests.support.triton import arrays, grpc_stream, open_stream, triton_server
from tests.toys.studio import FRAME, SAMPLE_RATE

pytestmark = pytest.mark.slow

STATE = np.float32([[1, 2, 3], [4, 5, 6]])
RATE = {"audio_sample_rate": np.uint32([SAMPLE_RATE])}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with triton_server(tmp_path_factory.mktemp("repository")) as server:
        server.write("studio", "tests.toys.studio:Studio")
        limits = {"max_concurrent_requests": 2, "max_call_input_mb": 0.1}
        server.write("mirror", "tests.toys.studio:Mirror", {"enable_metrics": "true"}, **limits)
        server.load("studio", "mirror")
        yield server


def test_every_kind_of_input_reaches_the_model(server):
    asked = {
        "text_input": "Well?",
        "image_pixels": np.zeros((2, 4, 5, 3), np.uint8),
        "audio": [recording(tone(0.5)), b64(recording(tone(0.25)))],
        "audio_samples": np.zeros(300, np.float32),
        "video": b"\0" * 7,
    }
    [text] = server.infer("studio_unary", asked | RATE)["text_output"]
    assert text.decode().split(", ") == [
        *["5x4 picture"] * 2,
        *(f"{count} samples" for count in (4000, 2000, 300)),
        "7 bytes of video",
        "Well?",
    ]


def test_outputs_are_typed_over_grpc_and_the_same_in_json(server):
    modalities = ["text", "audio", "image", "action"]
    asked = {"text_input": "Hi", "output_modalities": modalities}
    options = {"seed": 1, "voice": "high", "max_tokens": 2}
    typed = server.infer("studio_unary", asked | {"robot_state": STATE}, parameters=options)
    np.testing.assert_array_equal(typed["action_output"], [2 * STATE, 4 * STATE], strict=True)
    np.testing.assert_array_equal(
        typed["audio_output"], np.full(2 * FRAME, 16384, np.int16), strict=True
    )
    assert (typed["image_output"].dtype, typed["image_output"].shape) == (np.uint8, (1, 6, 8, 3))
    assert (typed["text_output"].tolist(), typed["sample_rate"].tolist()) == (
        [b"Hi"],
        [SAMPLE_RATE],
    )

    asked["sampling_parameters"] = json.dumps(options | {"robot_state": STATE.tolist()})
    listed = server.generate("studio", **asked).json()
    assert listed["audio_output"] == typed["audio_output"].tolist()
    for name in ("image", "action"):
        shaped = np.reshape(listed[f"{name}_output"], listed[f"{name}_shape"])
        np.testing.assert_array_equal(shaped, typed[f"{name}_output"])

    files = server.generate("studio", **asked, return_base64=True).json()
    assert not {"audio_output", "image_output", "action_output"} & files.keys()
    sound, rate = soundfile.read(io.BytesIO(base64.b64decode(files["audio_base64"])), dtype="int16")
    assert (sound.tolist(), rate) == (typed["audio_output"].tolist(), SAMPLE_RATE)
    picture = Image.open(io.BytesIO(base64.b64decode(files["image_base64"])))
    np.testing.assert_array_equal(picture, typed["image_output"][0])
    assert (
        b"".join(map(base64.b64decode, files["action_base64"])) == typed["action_output"].tobytes()
    )


def test_sound_and_steps_stream_as_they_are_made(server):
    asked = {"robot_state": STATE, "output_modalities": ["audio", "action"], "stream": True}
    with grpc_stream(server, "studio", **asked) as responses:
        parts = list(map(arrays, responses))
    assert [len(part["audio_output"]) for part in parts if "audio_output" in part] == [FRAME] * 3
    steps = [part["action_output"] for part in parts if "action_output" in part]
    np.testing.assert_array_equal(steps, [[2 * STATE], [4 * STATE], [8 * STATE]])


@pytest.mark.parametrize(
    ("inputs", "code", "cause"),
    [
        ({"audio_samples": STATE[0]}, "INVALID_ARGUMENT", "audio_sample_rate"),
        ({"audio_samples": STATE[0] * np.nan} | RATE, "INVALID_ARGUMENT", "not finite"),
        ({"robot_state": np.zeros((10**9, 0), np.float32)}, "INVALID_ARGUMENT", "is empty"),
        ({"robot_state": np.zeros((2, 2**20), np.float32)}, "INVALID_ARGUMENT", "may hold"),
        ({"robot_state": STATE * np.inf}, "INVALID_ARGUMENT", "robot_state"),
        (
            {"robot_state": STATE, "sampling_parameters": {"robot_state": [[1]]}},
            "INVALID_ARGUMENT",
            "both",
        ),
        (
            {"output_modalities": "audio", "sampling_parameters": {"n": 2}},
            "INVALID_ARGUMENT",
            "text output only",
        ),
        ({"sampling_parameters": {"fail_with": 500}}, "INTERNAL", "asked to fail"),
        ({"sampling_parameters": {"fail_with": 503}}, "UNAVAILABLE", "asked to fail"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_errors_have_their_codes(server, inputs, code, cause):
    with pytest.raises(InferenceServerException, match=cause) as raised:
        server.infer("studio_unary", {"text_input": "Hi"} | inputs)
    assert raised.value.status() == f"StatusCode.{code}"


def test_a_fault_in_the_worker_fails_its_request_alone(server):
    def draw(width):
        asked = {"text_input": "Hi", "output_modalities": "image"}
        return server.infer(
            "studio_unary", asked, parameters={"width": width, "poisoned": width == 9}
        )

    with ThreadPoolExecutor(3) as pool:
        narrow, poisoned, wide = (pool.submit(draw, width) for width in (8, 9, 10))
    assert poisoned.exception().status() == "StatusCode.INTERNAL"
    assert "a poisoned row" in poisoned.exception().message()
    assert [reply.result()["image_output"].shape[2] for reply in (narrow, wide)] == [8, 10]


def test_a_reader_that_pauses_gets_all_the_speech(server):
    body = {"text_input": "Hi", "output_modalities": "audio", "stream": True, "max_tokens": 40}
    url = f"{server.url}/v2/models/studio/generate_stream"
    with httpx.stream("POST", url, json=body, timeout=60) as response:
        time.sleep(0.6)
        events = [json.loads(line[6:]) for line in response.iter_lines() if line]
    assert [s for event in events for s in event.get("audio_output", [])] == [8192] * 40 * FRAME


def frame(level):
    return {"audio_samples": np.full(4, level / 32767, np.float32)} | RATE


def test_a_sequence_streams_on_its_first_request(server):
    def next_sound():
        while (sound := (result := stream.receive()).as_numpy("audio_output")) is None:
            pass
        return result.get_response().id, sound.tolist()

    with open_stream(server) as stream:
        for number in (1, 2):
            opening = frame(number) | {"stream": True}
            stream.send(
                "mirror",
                opening,
                request_id=f"call {number}",
                sequence_id=number,
                sequence_start=True,
            )
            assert next_sound() == (f"call {number}", [-number] * 4)
        for number in (2, 1):
            stream.send("mirror", frame(10 * number), sequence_id=number)
            assert next_sound() == (f"call {number}", [-10 * number] * 4)
        for number in (1, 2):
            stream.send("mirror", frame(100), sequence_id=number, sequence_end=True)
            assert next_sound() == (f"call {number}", [-100] * 4)


def test_a_sequence_of_unary_calls_gets_the_reply_piece_by_piece(server):
    def send(level, **edges):
        reply = server.infer("mirror_unary", frame(level), sequence_id="call", **edges)
        return list(reply.get("audio_output", []))

    heard = send(1, sequence_start=True)
    with pytest.raises(InferenceServerException, match="already open") as raised:
        send(9, sequence_start=True)
    assert raised.value.status() == "StatusCode.ALREADY_EXISTS"
    for late in ({"return_base64": True}, {"output_modalities": "text"}):
        with pytest.raises(InferenceServerException, match="only the first request"):
            server.infer("mirror_unary", frame(9) | late, sequence_id="call")
    levels = [1]
    while not heard:
        levels.append(len(levels) + 1)
        heard += send(levels[-1])
    heard += send(0, sequence_end=True)
    assert heard == [-level for level in [*levels, 0] for _ in range(4)]
    with pytest.raises(InferenceServerException, match="not open"):
        send(1)


def test_a_sequence_over_generate_and_one_that_bad_input_ends(server):
    def send(**body):
        return server.generate("mirror", sequence_id=7, **body)

    sound = {"audio": b64(recording(np.full(4, 0.25), SAMPLE_RATE))}
    replies = [send(**sound, sequence_start=True).json(), send(sequence_end=True).json()]
    assert [sample for reply in replies for sample in reply.get("audio_output", [])] == [-8192] * 4
    send(**sound, sequence_start=True).raise_for_status()
    assert "takes no text" in send(text_input="Hi").text
    assert "not open" in send(**sound).text
    server.wait_for(lambda: server.scrape()("requests_in_flight", model="mirror") == 0, 10)


def test_each_limit_ends_a_sequence_with_its_code(server):
    def refusal(inputs, **place):
        with pytest.raises(InferenceServerException) as raised:
            server.infer("mirror_unary", inputs, **place)
        return raised.value.status().removeprefix("StatusCode."), raised.value.message()

    for name in "ab":
        server.infer("mirror_unary", frame(1), sequence_id=name, sequence_start=True)
    code, reason = refusal(frame(1), sequence_id="c", sequence_start=True)
    assert (code, "max_concurrent_requests" in reason) == ("UNAVAILABLE", True)
    code, reason = refusal({"audio_samples": np.zeros(30_000, np.float32)} | RATE, sequence_id="a")
    assert (code, "max_call_input_mb" in reason) == ("INVALID_ARGUMENT", True)
    assert "not open" in refusal(frame(1), sequence_id="a")[1]
    for name, starts in (("b", False), ("c", True)):
        edges = {"sequence_start": starts, "sequence_end": True}
        reply = server.infer("mirror_unary", frame(2), sequence_id=name, **edges)
        assert reply["audio_output"][-4:].tolist() == [-2] * 4


def test_the_metadata_lists_only_what_a_model_has(server):
    declared = httpx.get(f"{server.url}/v2/models/mirror").json()
    names = {tensor["name"] for tensor in declared["inputs"] + declared["outputs"]}
    assert {"audio", "audio_output"} <= names
    assert not {"image", "robot_state", "text_output"} & names


def test_the_examples_run(server, tmp_path):
    said, heard, drawn = (tmp_path / name for name in ("said.wav", "heard.wav", "drawn.png"))
    server.example("speak", "studio_unary", "Hi", said, "--voice", "high")
    assert server.example("describe_file", "studio_unary", said) == f"{3 * FRAME} samples\n"
    assert "bytes of video" in server.example("describe_file", "studio_unary", said, "--kind=video")
    server.example("live_call", "mirror_unary", said, heard)
    assert soundfile.read(heard, dtype="int16")[0].tolist() == [-16384] * 3 * FRAME
    server.example("draw", "studio_unary", "A cat", drawn)
    assert Image.open(drawn).size == (8, 6)
    assert json.loads(server.example("act", "studio_unary", "Wave", "1", "2"))[0] == [[2, 4]]


def heard(server, file):
    return server.infer("studio_unary", {"audio": file})["text_output"][0].decode()


def test_photos_arrive_upright_and_on_white(server):
    def edit(file):
        asked = {"image": file, "output_modalities": "image"}
        return server.infer("studio_unary", asked)["image_output"][0]

    ordinary_files.check_photos(edit)


def test_recordings_of_every_format_are_heard(server):
    ordinary_files.check_recordings(lambda file: heard(server, file))


def test_a_wav_has_one_header_and_is_accepted_as_input_and_a_cut_is_reported(server):
    asked = {"text_input": "Hi", "output_modalities": "audio", "return_base64": True}
    reply = server.infer("studio_unary", asked | {"return_finish_reason": True})
    wav = base64.b64decode(reply["audio_base64"][0])
    assert (wav.count(b"RIFF"), int.from_bytes(wav[40:44], "little")) == (1, 6 * FRAME)
    assert heard(server, wav) == f"{3 * FRAME} samples"
    assert reply["finish_reason"].tolist() == [b"length"]


def test_speech_that_the_engine_cuts_is_an_error_unless_the_finish_reason_is_asked_for(server):
    asked = {"text_input": "Hi", "output_modalities": "audio"}
    asked["sampling_parameters"] = {"runaway": True}
    reply = server.infer("studio_unary", asked | {"return_finish_reason": True})
    assert (len(reply["audio_output"]), reply["finish_reason"][0]) == (2 * FRAME, b"length")
    with pytest.raises(InferenceServerException, match="was cut"):
        server.infer("studio_unary", asked)
    body = {"text_input": "Hi", "output_modalities": "audio", "stream": True, "runaway": True}
    lines = httpx.post(f"{server.url}/v2/models/studio/generate_stream", json=body).text.split("\n")
    *events, last = [json.loads(line.removeprefix("data: ")) for line in lines if line]
    assert sum(len(event.get("audio_output", [])) for event in events) == 2 * FRAME
    assert "was cut" in last["error"]


def test_oversized_input_and_local_paths_are_refused(server, tmp_path):
    def refusal(name, value):
        with pytest.raises(InferenceServerException) as raised:
            server.infer("studio_unary", {"text_input": "Hi", name: value})
        assert raised.value.status() == "StatusCode.INVALID_ARGUMENT"
        return raised.value.message()

    ordinary_files.check_oversized_files(refusal)
    for value, cause in [(ordinary_files.DEEP, "levels deep"), ([[]] * 10**6, "1,000,000")]:
        ordinary_files.check_refused(cause, refusal, "sampling_parameters", {"seed": value})
    (path := tmp_path / "own.wav").write_bytes(recording(tone()))
    assert "not valid base64" in refusal("audio", path.as_uri())
