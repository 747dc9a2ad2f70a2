"""Whatever a client sends on a WebSocket, it is answered, and nothing is left behind."""

import contextlib
import json
from collections import Counter

import msgspec
import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from websockets.sync.client import connect

from mstar.errors import BadRequest
from mstar.graph.options import ChatOptions
from mstar.server.routes import openpi_codec
from mstar.server.routes.websocket_messages import Append, Opening
from tests.server.test_input_limits import in_a_thread, served
from tests.support.properties import examples, plain_data
from tests.support.samples import b64, circle, encoded
from tests.toys.listener import FRAME, RATE

echo, smolvlm = served("tests.toys.listener:Echo"), served("smolvlm")

CODECS = st.sampled_from([msgspec.json, msgspec.msgpack])
# msgpack can hold more than JSON can.
ODD = st.sampled_from([b"\xff", float("nan"), 2**64 - 1, {1: 2}, msgspec.msgpack.Ext(5, b"")])
VALUES = plain_data(ODD)
RAW = st.text(max_size=20) | st.binary(max_size=20) | st.just(b"\x81\xa1a\x81\x80\x01")


class Line:
    def __init__(self, socket):
        self.socket = socket

    def send(self, fields, codec=msgspec.msgpack):
        try:
            frame = codec.encode(fields)
        except TypeError:
            frame, codec = msgspec.msgpack.encode(fields), msgspec.msgpack
        self.socket.send(frame, text=codec is msgspec.json)

    def receive(self):
        frame = self.socket.recv(60)
        reply = json.loads(frame) if isinstance(frame, str) else msgspec.msgpack.decode(frame)
        assert reply.get("status", 400) < 500, reply
        return reply

    def last(self):
        while "data" in (reply := self.receive()):
            pass
        return reply


@contextlib.contextmanager
def dial(http, path="/generate/ws"):
    url = f"ws://127.0.0.1:{http.base_url.port}{path}"
    with connect(url, proxy=None, max_queue=None) as socket:
        yield Line(socket)


def changes(names, values=VALUES):
    return st.dictionaries(st.sampled_from(names), values, max_size=2)


def schema_of(value):
    return {"type": "json_schema", "json_schema": {"schema": {"const": value}}}


@in_a_thread
def test_any_request_ends_once_and_leaves_the_socket_open(smolvlm):
    files = st.sampled_from([encoded(circle(size=(16, 16))), b"\x89PNG", b""])
    uploads = st.lists(st.fixed_dictionaries({"data": files}, optional={"name": st.text()}))
    options = changes(ChatOptions.__struct_fields__) | VALUES.map(
        lambda value: {"response_format": schema_of(value)}
    )
    requests = st.one_of(
        changes([*Opening.__struct_fields__, "append"]),
        uploads.map(lambda files: {"files": files[:2]}),
        options.map(lambda given: {"model_kwargs": given | {"max_output_tokens": 2}}),
    )
    usual, endings = {"text": "Hi", "model_kwargs": {"max_output_tokens": 2}}, Counter()

    @examples(120)
    @given(requests | RAW, CODECS)
    def check(request, codec):
        if isinstance(request, dict):
            # Without its options it would write to the end of the context.
            line.send(usual | {name: v for name, v in request.items() if v or v == 0}, codec)
        else:
            line.socket.send(request)
        last = line.last()
        assert ("finish" in last) != ("error" in last)
        endings["finish" in last] += 1
        line.send({"request_id": "nobody", "end_input": True})
        assert line.receive()["request_id"] == "nobody"

    with dial(smolvlm) as line:
        check()
    assert endings[True] > 10 < endings[False]


def sound(level):
    return np.full(FRAME, level, "<i2").tobytes()


def append(level):
    return {"append": {"files": [{"data": sound(level)}], "model_kwargs": {"sample_rate": RATE}}}


OPEN, END = {"output_modalities": "audio"}, {"end_input": True}
NOISE = st.one_of(
    st.sampled_from(
        [OPEN, END, append(9), {"append": {"text": "Hi"}}, {"end_input": ["audio_in"]}]
    ),
    changes([*Append.__struct_fields__[1:], *Opening.__struct_fields__[:-2]]),
    changes(["text", "files", "model_kwargs", "end_input"]).map(lambda inner: {"append": inner}),
)


@in_a_thread
def test_a_call_is_exact_whatever_other_calls_on_its_socket_do(echo):
    """Closing the socket must then end those others, which the fixture checks."""
    steps = st.lists(
        st.integers(1, 999) | st.tuples(st.sampled_from("ab"), NOISE, CODECS), max_size=9
    )
    numbers = iter(range(10**6))

    @examples(60)
    @given(steps)
    def check(script):
        number, heard, levels = next(numbers), b"", []
        with dial(echo) as line:
            line.send(OPEN | {"request_id": (mine := f"mine{number}")})
            for step in script:
                if isinstance(step, int):
                    levels.append(step)
                    line.send(append(step) | {"request_id": mine})
                else:
                    line.send(step[1] | {"request_id": f"{step[0]}{number}"}, step[2])
            line.send(END | {"request_id": mine})
            while (reply := line.receive())["request_id"] != mine or "data" in reply:
                heard += reply["data"] if reply["request_id"] == mine else b""
        assert (reply.get("finish"), heard) == (True, b"".join(sound(-n) for n in levels))

    check()


def nested(path, value):
    return {path[0]: nested(path[1:], value)} if path else value


SETTINGS = ["type", "instructions", "output_modalities", "max_output_tokens", "include", "audio"]
SETTINGS += ["model_kwargs", "model_kwargs.seed", "audio.input", "audio.input.format.type"]
SETTINGS += ["audio.input.format.rate", "audio.input.turn_detection", "audio.output.voice"]
SETTINGS += ["audio.input.turn_detection.type", "audio.output.format.rate", "audio.output.speed"]
WORDS = st.sampled_from(["audio/pcmu", "semantic_vad", "transcription", ["text"], 8000, 44_100, 1])
KINDS = [f"input_audio_buffer.{verb}" for verb in ("append", "commit", "clear")]
KINDS += ["response.create", "response.cancel", "session.update"]
EVENTS = st.one_of(
    st.just({"type": KINDS[0], "audio": b64(sound(5) * 9)}),
    st.builds(
        lambda kind, fields: {"type": kind} | fields,
        st.sampled_from(KINDS),
        changes(["type", "audio", "session", "event_id", "response", "response_id"], plain_data()),
    ),
    st.builds(
        lambda path, value: {"type": KINDS[-1], "session": nested(path.split("."), value)},
        st.sampled_from(SETTINGS),
        WORDS | plain_data(),
    ),
).map(json.dumps)


@in_a_thread
def test_a_realtime_session_outlives_any_events(echo):
    @examples(60)
    @given(st.lists(EVENTS | EVENTS | RAW, max_size=8))
    def check(frames):
        with dial(echo, "/v1/realtime") as line:
            for frame in [*frames, json.dumps({"event_id": "the last one"})]:
                line.socket.send(frame)
            while (error := line.receive().get("error", {})).get("event_id") != "the last one":
                assert int(error.get("code", 400)) < 500, error

    check()


ARRAYS = st.fixed_dictionaries(
    {b"__ndarray__": st.just(True)},
    optional={
        b"data": st.sampled_from([b"", b"\xff" * 4, bytes(8)]) | VALUES,
        b"dtype": st.sampled_from(["<f4", "|u1", "<U1", "<U0", "|S0", "|O8"]) | VALUES,
        b"shape": st.lists(st.integers(-2, 4) | st.just(2**62), max_size=3) | VALUES,
    },
)


@examples(200)
@given(st.dictionaries(st.text(max_size=3), ARRAYS | VALUES, max_size=2))
def test_any_observation_is_read_or_refused(observation):
    with contextlib.suppress(BadRequest):
        entries = openpi_codec.decode(msgspec.msgpack.encode(observation))
        assert not any(getattr(value, "dtype", None) == np.dtype("O") for value in entries.values())
