"""The shipped model repository under the real `tritonserver`."""

import contextlib
import json
import shutil

import httpx
import pytest
from tritonclient.utils import InferenceServerException

from mstar.engine import EngineConfig
from mstar.integrations.triton.local import server_command
from mstar.integrations.triton.repository import write_model
from tests.conftest import ROOT
from tests.support.samples import b64, circle, encoded
from tests.support.servers import (
    assert_listens_on_loopback_only,
    assert_work_stops,
    free_port,
    is_gone,
    running,
    serving,
    wait_for,
)
from tests.support.triton import grpc_stream

SHIPPED = ROOT / "model_repository"
ENDLESS = {"text_input": "Hi", "stream": True, "sampling_parameters": '{"ignore_eos": true}'}


def test_the_shipped_repository_is_what_the_generator_writes(tmp_path):
    write_model(tmp_path / "smolvlm", EngineConfig(model="smolvlm"), {})
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert [(SHIPPED / f.relative_to(tmp_path)).read_text() for f in files] == [
        f.read_text() for f in files
    ]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    repository, port = tmp_path_factory.mktemp("triton") / "models", free_port()
    shutil.copytree(SHIPPED, repository)
    with (repository / "smolvlm" / "mstar.yaml").open("a") as config:
        config.write("weights: tiny\n")
    command, environment = server_command(repository, "127.0.0.1", port)

    def ready():
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(f"{server.url}/v2/models/smolvlm/ready").is_success

    with running(command, port, environment) as server:
        server.wait_for(ready)
        family = server.family()
        yield server
    wait_for(lambda: all(map(is_gone, family)), 5)


def generate(server, route="generate", **body):
    return httpx.post(f"{server.url}/v2/models/smolvlm/{route}", json={"max_tokens": 6} | body)


@pytest.mark.slow
class TestServer:
    def test_it_listens_only_where_told(self, server):
        assert_listens_on_loopback_only(server)

    def test_a_raw_prompt_is_echoed_unless_excluded_or_streamed(self, server):
        asked = {"text_input": "Once", "return_finish_reason": True}
        reply = generate(server, **asked, exclude_input_in_output=True).json()
        assert (reply["finish_reason"], bool(reply["text_output"])) == ("length", True)
        assert generate(server, **asked).json()["text_output"] == "Once" + reply["text_output"]
        lines = generate(server, "generate_stream", **asked, stream=True).text.split("\n\n")[:-1]
        pieces = [json.loads(line.removeprefix("data: "))["text_output"] for line in lines]
        assert "".join(pieces) == reply["text_output"]

    def test_a_prompt_may_place_its_own_picture(self, server):
        asked = {"image": b64(encoded(circle())), "exclude_input_in_output": True, "detail": "low"}
        templated = generate(server, text_input="What?", **asked).json()
        raw = generate(server, text_input="user: <image>What?\nassistant:", **asked).json()
        assert raw["text_output"] == templated["text_output"]

    @pytest.mark.parametrize(
        ("inputs", "cause"),
        [
            ({"stream": True}, "needs text_input"),
            ({"text_input": b"\xff"}, "not UTF-8"),
            ({"image": "not base64!"}, "image input is not valid base64"),
            ({"image": b64(b"junk")}, "the image is not one of"),
            ({"text_input": "Hi", "sampling_parameters": "{"}, "not valid JSON"),
            ({"text_input": "Hi", "sampling_parameters": '{"max_tokens": 0}'}, "max_tokens"),
            ({"text_input": "Hi", "sampling_parameters": '{"topk": 1}'}, "did you mean 'top_k'"),
        ],
        ids=lambda value: value if isinstance(value, str) else "",
    )
    def test_bad_input_is_an_invalid_argument(self, server, inputs, cause):
        with (
            grpc_stream(server, "smolvlm", **inputs) as responses,
            pytest.raises(InferenceServerException, match=cause) as raised,
        ):
            next(responses)
        assert "INVALID_ARGUMENT" in raised.value.status()

    def test_a_cancel_stops_the_work(self, server):
        with grpc_stream(server, "smolvlm", cancel=True, **ENDLESS) as responses:
            assert next(responses).as_numpy("text_output") is not None
        assert_work_stops(server)


@pytest.mark.slow
def test_a_launched_server_exits_with_an_error_when_its_worker_dies():
    with serving("llama", "--weights", "tiny", "--frontend", "triton") as launched:
        launched.workers()[0].kill()
        assert launched.process.wait(20) == 1
