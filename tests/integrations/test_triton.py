"""Text through the real `tritonserver`, as clients of its vLLM backend ask for it."""

import asyncio
import json
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest
from tritonclient.grpc import InferRequestedOutput, aio
from tritonclient.utils import InferenceServerException

from tests.conftest import ROOT
from tests.integrations import ordinary_files
from tests.support.samples import b64, circle, encoded
from tests.support.servers import assert_listens_on_loopback_only, assert_work_stops
from tests.support.triton import (
    arrays,
    grpc_client,
    grpc_stream,
    open_stream,
    tensors,
    triton_server,
)

pytestmark = pytest.mark.slow

TOOL = {"type": "function", "function": {"name": "look"}}
ONCE = {"text_input": "Once", "exclude_input_in_output": True}
ENDLESS = {"text_input": "Hi", "sampling_parameters": {"ignore_eos": True, "prefix_cache": False}}


@pytest.fixture(scope="module")
def profiles(tmp_path_factory):
    return tmp_path_factory.mktemp("profiles") / "stats.txt"


@pytest.fixture(scope="module")
def server(tmp_path_factory, profiles):
    parameters = {"enable_metrics": "true", "log_stats_file": str(profiles)}
    with triton_server(tmp_path_factory.mktemp("repository")) as server:
        server.write("m", "smolvlm", parameters, max_seq_len=4096)
        server.load("m")
        yield server


def generate(server, route="generate", **body):
    return server.generate("m", route, **{"max_tokens": 6} | body)


def test_it_listens_only_where_told_and_loads_the_weights_once(server):
    assert_listens_on_loopback_only(server)
    assert len(server.workers()) == 1


def test_all_five_ways_in_give_the_same_text(server):
    text = generate(server, **ONCE).json()["text_output"]
    assert text
    lines = generate(server, "generate_stream", **ONCE, stream=True).text.split("\n\n")[:-1]
    assert "".join(json.loads(line[6:])["text_output"] for line in lines) == text

    limited = ONCE | {"sampling_parameters": {"max_tokens": 6}}
    assert server.infer("m_unary", limited)["text_output"].tolist() == [text.encode()]
    with grpc_stream(server, "m", **limited, stream=True) as responses:
        assert b"".join(r.as_numpy("text_output")[0] for r in responses) == text.encode()

    prompt = {"name": "text_input", "shape": [1], "datatype": "BYTES", "data": ["Once"]}
    body = {"inputs": [prompt], "parameters": {"max_tokens": 6}}
    [output] = httpx.post(f"{server.url}/v2/models/m_unary/infer", json=body).json()["outputs"]
    assert output["data"] == ["Once" + text]


def test_a_prompt_may_place_its_own_picture(server):
    picture = circle(size=(64, 48))
    asked = {"image": b64(encoded(picture)), "exclude_input_in_output": True, "detail": "low"}
    templated = generate(server, text_input="What?", **asked).json()["text_output"]
    raw = generate(server, text_input="user: <image>What?\nassistant:", **asked).json()
    assert raw["text_output"] == templated
    rest = {"text_input": "What?", "sampling_parameters": {"max_tokens": 6, "detail": "low"}}
    for form in ({"image": encoded(picture)}, {"image_pixels": np.array(picture)[None]}):
        assert server.infer("m_unary", rest | form)["text_output"][0].decode() == templated


@pytest.mark.parametrize("stream", [False, True])
async def test_a_client_of_the_vllm_backend(server, stream):
    """Its sample client pipelines prompts on one stream, and writes its numbers as strings."""
    sampling = {"temperature": "0.1", "top_p": "0.95", "max_tokens": "9", "seed": "1"}
    prompts = ["Hello, my name is", "The future of AI is"]

    async def requests():
        for number, prompt in enumerate(prompts):
            yield {
                "model_name": "m",
                "inputs": tensors(
                    text_input=prompt,
                    stream=stream,
                    sampling_parameters=sampling,
                    exclude_input_in_output=stream,
                ),
                "outputs": [InferRequestedOutput("text_output")],
                "request_id": str(number),
                "parameters": sampling,
            }

    texts = ["", ""]
    async with aio.InferenceServerClient(f"127.0.0.1:{server.port + 1}") as client:
        async for result, error in client.stream_infer(requests()):
            assert error is None
            texts[int(result.get_response().id)] += result.as_numpy("text_output")[0].decode()
    typed = {"temperature": 0.1, "top_p": 0.95, "max_tokens": 9, "seed": 1}
    for prompt, text in zip(prompts, texts, strict=True):
        echoed = (await asyncio.to_thread(generate, server, text_input=prompt, **typed)).json()
        assert prompt * stream + text == echoed["text_output"] != prompt


def test_vllms_sampling_options(server):
    sampling = {"stop_token_ids": [70], "logit_bias": {"70": 100}, "min_tokens": 3}
    sampling |= {"prompt_logprobs": 1, "priority": -1, "cache_salt": "a"}
    asked = ONCE | {"return_metadata": True, "return_num_output_tokens": True}
    outputs = server.infer("m_unary", asked | {"sampling_parameters": sampling})
    assert outputs["num_output_tokens"].tolist() == [4]
    assert len(json.loads(outputs["metadata"][0])["prompt_logprobs"]) == len("Once")
    assert "priority" in generate(server, **ONCE, priority="high").json()["error"]


def test_the_request_that_tritons_openai_frontend_makes(server):
    """With `--backend vllm` it sends these seven inputs, and OpenAI's defaults as options."""
    sampling = {"frequency_penalty": 0, "presence_penalty": 0, "n": 1, "top_p": 1, "seed": 2}
    sampling |= {"temperature": 0.7, "ignore_eos": True, "max_tokens": 7, "min_tokens": 0}
    switches = ("logprobs", "num_input_tokens", "num_output_tokens")
    asked = ONCE | {f"return_{name}": True for name in switches}
    with grpc_stream(
        server, "m", **asked, stream=True, sampling_parameters=sampling | {"logprobs": 2}
    ) as responses:
        outputs = list(map(arrays, responses))
    assert {(len(o["text_output"]), o["num_input_tokens"].item()) for o in outputs} == {(1, 4)}
    assert sum(o["num_output_tokens"].item() for o in outputs) == 7
    positions = [position for o in outputs for position in json.loads(o["logprobs"][0])]
    assert len(positions) == 7
    for position in positions:
        ranked = sorted((e for e in position.values() if e["rank"]), key=lambda e: e["rank"])
        assert [entry["rank"] for entry in ranked] == [1, 2]
        assert 0 > ranked[0]["logprob"] >= ranked[1]["logprob"]


def test_each_sequence_has_an_element_in_every_output(server):
    sampling = {"n": 3, "temperature": 1, "seed": 5, "max_tokens": 4, "ignore_eos": True}
    switches = ("finish_reason", "cumulative_logprob", "logprobs", "num_output_tokens")
    asked = ONCE | {f"return_{name}": True for name in switches}
    whole = server.infer("m_unary", asked | {"sampling_parameters": sampling | {"logprobs": 0}})
    assert len(set(whole["text_output"])) == 3
    assert whole["finish_reason"].tolist() == [b"length"] * 3
    assert whole["num_output_tokens"].tolist() == [4] * 3
    chosen = [[e["logprob"] for p in json.loads(s) for e in p.values()] for s in whole["logprobs"]]
    np.testing.assert_allclose(whole["cumulative_logprob"], np.sum(chosen, 1), rtol=1e-5)

    with grpc_stream(server, "m", **asked, stream=True, sampling_parameters=sampling) as responses:
        parts = list(map(arrays, responses))
    assert np.sum([p["text_output"] for p in parts], 0).tolist() == whole["text_output"].tolist()
    assert b"None" in parts[0]["finish_reason"]
    assert parts[0]["logprobs"].tolist() == [b"null"] * 3
    np.testing.assert_allclose(parts[-1]["cumulative_logprob"], whole["cumulative_logprob"], 1e-4)


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        ({"return_logprobs": True}, "needs text_input"),
        ({"text_input": b"\xff"}, "text_input is not UTF-8"),
        ({"image": "not base64!"}, "image input is not valid base64"),
        ({"image": b64(b"junk")}, "the image is not one of"),
        ({"image_pixels": np.zeros((8_000_000, 0, 0, 3), np.uint8)}, "'image_pixels' is empty"),
        ({"image_pixels": np.zeros((65, 1, 1, 3), np.uint8)}, "'image_pixels' may have 64"),
        ({"image": [""] * 65}, "'image' may have 64"),
        ({"text_input": "Hi", "sampling_parameters": {"tools": [TOOL]}}, "set apply_chat_template"),
        ({"text_input": "Hi", "output_modalities": "audio"}, "gives no 'audio'"),
        ({"text_input": "Hi", "sampling_parameters": "{"}, "sampling_parameters is not valid JSON"),
        ({"text_input": "Hi", "sampling_parameters": {"max_tokens": 0}}, "max_tokens"),
        ({"text_input": "Hi", "sampling_parameters": {"top_p": "most"}}, "top_p"),
        ({"text_input": "Hi", "sampling_parameters": {"prompt_logprobs": 1}}, "return_metadata"),
        ({"text_input": "Hi", "sampling_parameters": {"n": 500}}, "n: Expected `int` <= 128"),
        ({"text_input": "Hi", "sampling_parameters": {"topk": 1}}, "did you mean 'top_k'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_an_invalid_argument_that_names_it(server, inputs, cause):
    with pytest.raises(InferenceServerException, match=cause) as unary:
        server.infer("m_unary", inputs)
    with (
        grpc_stream(server, "m", **inputs) as responses,
        pytest.raises(InferenceServerException, match=cause) as streamed,
    ):
        next(responses)
    assert unary.value.status() == streamed.value.status() == "StatusCode.INVALID_ARGUMENT"


@pytest.mark.parametrize(
    "inputs", [{"text_input": np.float32([1])}, {"text_input": ["a", "b"]}, {"audio": "AAAA"}]
)
def test_triton_itself_refuses_what_the_config_does_not_declare(server, inputs):
    with pytest.raises(InferenceServerException, match=next(iter(inputs))) as raised:
        server.infer("m_unary", inputs)
    assert raised.value.status() == "StatusCode.INVALID_ARGUMENT"


def test_the_unary_model_refuses_streams_and_a_text_model_sequences(server):
    with pytest.raises(InferenceServerException, match="stream from m"):
        server.infer("m_unary", ONCE | {"stream": True})
    with pytest.raises(InferenceServerException, match="no live input"):
        server.infer("m_unary", ONCE, sequence_id=1, sequence_start=True)


def settled(server):
    """A scrape once nothing is in flight, and the workers have reported on all that was."""
    server.wait_for(lambda: server.scrape()("requests_in_flight") == 0, 30)
    time.sleep(2)
    return server.scrape()


@pytest.mark.parametrize("model", ["m", "m_unary"])
def test_sixteen_requests_share_batches(server, model):
    asked = ONCE | {"sampling_parameters": {"max_tokens": 200, "ignore_eos": True}}

    def ask(_):
        if model == "m_unary":
            return server.infer(model, asked)
        with grpc_stream(server, model, **asked, stream=True) as responses:
            return list(responses)

    before = settled(server)
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(ask, range(16)))
    after = settled(server)

    def gain(name, **labels):
        return after(name, model="m", **labels) - before(name, model="m", **labels)

    assert gain("requests_total", outcome="success") == 16
    assert gain("batch_size_sum") >= 16 * 200
    assert gain("batch_size_bucket", le="16.0") - gain("batch_size_bucket", le="8.0") > 20


@pytest.mark.parametrize("way", ["grpc stream", "grpc unary", "generate_stream"])
def test_a_cancel_frees_the_pages(server, profiles, way):
    def released():
        # Metrics lag, but a profile is written as soon as every worker has freed the pages.
        return profiles.read_text().count("(abort)")

    def held():
        scrape = server.scrape()
        return scrape("kv_pages_used") - scrape("kv_pages_cached")

    def wait_until_running():
        server.wait_for(lambda: server.scrape()("requests_in_flight") and held(), 30)

    before, released_before = server.scrape()("requests_total", outcome="abort"), released()
    if way == "grpc stream":
        with open_stream(server, cancel=True) as stream:
            stream.send("m", ENDLESS | {"stream": True})
            wait_until_running()
    elif way == "grpc unary":
        with grpc_client(server) as client:
            call = client.async_infer("m_unary", tensors(**ENDLESS), lambda result, error: None)
            wait_until_running()
            call.cancel()
    else:
        body = {"text_input": "Hi", "stream": True, "ignore_eos": True, "prefix_cache": False}
        with httpx.stream("POST", f"{server.url}/v2/models/m/generate_stream", json=body):
            wait_until_running()
    server.wait_for(lambda: released() > released_before, 1)
    assert_work_stops(server, seconds=0)
    server.wait_for(lambda: held() == 0, 10)
    assert server.scrape()("requests_total", outcome="abort") == before + 1


def test_the_streaming_example_asks_about_a_picture(server):
    picture, question = ROOT / "docs" / "circle.png", "What is this?"
    asked = {"text_input": question, "image": b64(picture.read_bytes()), "max_tokens": 64}
    printed = server.example("stream_text", "m", question, "--image", picture)
    assert printed == generate(server, **asked).json()["text_output"] + "\n"


def test_metrics_are_well_formed_and_beside_tritons_own(server):
    generate(server, **ONCE).raise_for_status()
    scrape = settled(server)
    labels = {"model": "m", "version": "1", "model_name": "smolvlm"}
    requests = scrape("requests_total", outcome="success", **labels)
    assert requests == scrape("e2e_request_latency_seconds_bucket", le="+Inf") > 0
    assert scrape("e2e_request_latency_seconds_count") == requests
    assert scrape("kv_pages_total", **labels) > 0
    assert "nv_inference_request_success" in scrape.text


def test_a_video_with_a_frame_missing_gives_the_others(server):
    def count_tokens(file):
        asked = {"video": b64(file), "video_fps": 10, "return_num_input_tokens": True}
        return generate(server, text_input="?", max_tokens=1, **asked).json()["num_input_tokens"]

    ordinary_files.check_short_video(count_tokens)


def test_characters_split_across_tokens_arrive_whole(server):
    asked = {"text_input": "Hi", "stream": True, "sampling_parameters": ordinary_files.SAYING_IT}
    with grpc_stream(server, "m", **asked) as responses:
        deltas = [arrays(response)["text_output"][0].decode() for response in responses]
    ordinary_files.check_split_characters(deltas)


def test_a_placeholder_typed_in_a_chat_stays_text(server):
    asked = {"text_input": "What does <image> do in SVG?", "apply_chat_template": True}
    for files in ({}, {"image": b64(encoded(circle(size=(64, 64))))}):
        reply = generate(server, **asked, **files, max_tokens=1, detail="low")
        assert reply.status_code == 200, reply.text


def test_a_huge_prompt_is_refused(server):
    ordinary_files.check_refused(
        "cannot fit in 4096 tokens",
        lambda: generate(server, text_input=ordinary_files.HUGE_PROMPT).json()["error"],
    )
