"""Every registered family gives the same answers through all three real frontends."""

import asyncio
import base64
import io
import json
import operator
import re
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import soundfile
from tritonclient.grpc import InferenceServerClient, InferenceServerException

from mstar.api.realtime.settings import is_duplex
from mstar.engine import Engine, parse_config
from mstar.errors import ConfigError
from mstar.registry import families, find_family
from tests.support import fine_tunes
from tests.support.asking import (
    DRAWING,
    OPTION_SETS,
    PICTURE,
    SOUND,
    TEXT,
    Ask,
    Reply,
    counts,
    from_generate,
    pixels,
    samples,
)
from tests.support.dynamo import dynamo_frontend
from tests.support.engines import engine_for
from tests.support.http import client_of
from tests.support.namespace import is_isolated, run_isolated
from tests.support.realtime import bytes_of, pcm_at, realtime
from tests.support.samples import b64, picture_question, recording
from tests.support.servers import free_port
from tests.support.speech import espeak
from tests.support.triton import arrays, grpc_stream, tensors, triton_server

pytestmark = pytest.mark.slow

# The samples in each append of a live call.
_PIECE = 5000
# What a frontend can see of a family. Those that agree in all of it share a case.
_DECLARED = ("prepare", "run", "options_type", "input_modalities", "output_modalities", "tasks")

# Each stands in for as long as no registered family has such output.
_STAND_INS = {"image": "tests.toys.studio:Painter", "action": "tests.toys.studio:Robot"}
_OVER_HTTP = ("text", "audio", "image")
# These families are served with an adapter too. The first two have real weights.
_FINE_TUNES = {
    "llama": fine_tunes.smollm2,
    "whisper": fine_tunes.whisper,
    "orpheus": fine_tunes.orpheus,
    "qwen3_tts": fine_tunes.qwen3_tts,
    "bagel": partial(
        fine_tunes.one_layer, "language_model.model.layers.0.mlp_moe_gen.down_proj", 160, 96
    ),
    "pi05": partial(fine_tunes.one_layer, "dit.layers.0.mlp.down_proj", 192, 64),
}


def cases(over_http):
    """Those whose output Dynamo carries over HTTP, or the others, which need KServe."""
    sharing, stand_ins = {}, dict(_STAND_INS)
    for name in families():
        try:
            declared = operator.attrgetter(*_DECLARED)(family := find_family(name))
            stand_ins.pop(modality := family.output_modalities[0], None)
            if "image" in family.output_modalities:
                stand_ins.pop("image", None)
        except ConfigError:
            # It then fails in a case of its own.
            declared, modality = name, "text"
        if (modality in _OVER_HTTP) == over_http:
            sharing.setdefault(declared, []).append(name)
    registered = [pytest.param(names[0], id="+".join(names)) for names in sharing.values()]
    toys = {kind: path for kind, path in stand_ins.items() if (kind in _OVER_HTTP) == over_http}
    return registered + [pytest.param(path, id=f"toy-{kind}") for kind, path in toys.items()]


def from_dynamo(dynamo, ask):
    def post(route, **body):
        def attempt():
            response = dynamo.http.post(
                route, json={"model": ask.adapter or ask.name} | body, timeout=300
            )
            # A model is listed as soon as the frontend has found one of its surfaces.
            return response.status_code not in (404, 503) and response

        response = dynamo.frontend.wait_for(attempt, 30)
        assert response.is_success, response.text
        return response

    if ask.modality not in _OVER_HTTP:
        return from_kserve(dynamo, ask)
    if ask.modality == "audio" and not ask.files:
        wav = post("/v1/audio/speech", input=ask.text, response_format="wav", **ask.options).content
        return [Reply(samples(wav))]
    if ask.modality == "image":
        source = f"data:image/png;base64,{b64(PICTURE)}" if ask.files else None
        body = {"prompt": ask.text, "input_reference": source} | ask.options
        made = post("/v1/images/generations", **body)
        return [Reply(pixels(base64.b64decode(made.json()["data"][0]["b64_json"])))]
    content = picture_question(PICTURE, "")[0]["content"][:1] if "image" in ask.files else []
    if "audio" in ask.files:
        content.append(
            {
                "type": "input_audio",
                "input_audio": {"data": b64(ask.files["audio"]), "format": "wav"},
            }
        )
    content += [{"type": "text", "text": ask.text}] * bool(ask.text)
    body = dict(ask.options, messages=[{"role": "user", "content": content if ask.files else TEXT}])
    body["max_tokens"] = body.pop("max_output_tokens")
    if ask.modality == "audio":
        spoken = post("/v1/chat/completions", **body, modalities=["text", "audio"]).json()
        url = spoken["choices"][0]["message"]["content"][-1]["audio_url"]["url"]
        return [Reply(samples(base64.b64decode(url.partition(",")[2])))]
    whole = post("/v1/chat/completions", **body).json()
    lines = post(
        "/v1/chat/completions", **body, stream=True, stream_options={"include_usage": True}
    )
    events = [json.loads(line[6:]) for line in lines.text.split("\n") if line.startswith("data: {")]
    deltas = [choice["delta"].get("content") or "" for e in events for choice in e["choices"]]
    return [
        Reply(whole["choices"][0]["message"]["content"].encode(), counts(whole["usage"])),
        Reply("".join(deltas).encode(), counts(events[-1]["usage"])),
    ]


def as_tensors(ask):
    options = {key: value for key, value in ask.options.items() if key not in ask.typed}
    inputs = ask.files | ask.typed | {"text_input": ask.text, "sampling_parameters": options}
    inputs |= {"output_modalities": ask.modality} if ask.modality in ("image", "audio") else {}
    inputs |= {"return_num_input_tokens": True, "return_num_output_tokens": True}
    # Random weights never end their speech, and without this output a cut is an error.
    inputs |= {"return_finish_reason": True}
    return inputs | {"apply_chat_template": True} if ask.modality == "text" else inputs


def joined(ask, responses):
    parts = [r[key] for r in responses if (key := f"{ask.modality}_output") in r]
    output = b"".join(part[0] if part.dtype == object else part.tobytes() for part in parts)
    made = sum(response["num_output_tokens"].item() for response in responses)
    return Reply(output, (responses[-1]["num_input_tokens"].item(), made))


def from_kserve(dynamo, ask):
    def attempt():
        try:
            return client.infer(ask.adapter or ask.name, tensors(**as_tensors(ask)))
        except InferenceServerException as error:
            # The frontend is still starting, or has not found the model yet.
            if error.status() not in ("StatusCode.UNAVAILABLE", "StatusCode.NOT_FOUND"):
                raise

    with InferenceServerClient(f"127.0.0.1:{dynamo.frontend.port}") as client:
        return [joined(ask, [arrays(dynamo.frontend.wait_for(attempt, 60))])]


def from_triton(server, ask):
    if ask.adapter:
        ask = replace(ask, options=ask.options | {"lora_name": ask.adapter})
    with grpc_stream(server, ask.name, **as_tensors(ask), stream=True) as responses:
        streamed = joined(ask, list(map(arrays, responses)))
    return [streamed, joined(ask, [server.infer(f"{ask.name}_unary", as_tensors(ask))])]


async def live_from_dynamo(dynamo, ask, reply_rate):
    said, rate = soundfile.read(io.BytesIO(SOUND), dtype="int16")
    audio = {"input": pcm_at(rate), "output": pcm_at(reply_rate) | {"speed": 1, "voice": "alloy"}}
    tracing = {"workflow_name": "", "group_id": "", "metadata": {"model_kwargs": ask.options}}
    dynamo.frontend.wait_for(lambda: re.search("Committed.*realtime", dynamo.frontend.log()), 30)
    async with realtime(dynamo.frontend.port) as call:
        await call.update(type="realtime", model=ask.name, audio=audio, tracing=tracing)
        await call.update(type="realtime", instructions=ask.text)
        await call.say(said, piece=_PIECE)
        await call.commit()
        return bytes_of(await call.until("response.done"))


def live_from_triton(server, ask):
    said, rate = soundfile.read(io.BytesIO(SOUND), dtype="int16")
    pieces = [{"audio": recording(said[n : n + _PIECE], rate)} for n in range(0, len(said), _PIECE)]
    inputs = [as_tensors(replace(ask, files={})), *pieces]
    model, last = f"{ask.name}_unary", len(pieces)
    responses = [
        server.infer(model, given, sequence_id=1, sequence_start=not n, sequence_end=n == last)
        for n, given in enumerate(inputs)
    ]
    return joined(ask, responses).output


async def live_transcript(port, ask):
    said, rate = soundfile.read(io.BytesIO(ask.files["audio"]), dtype="int16")
    async with realtime(port, model=ask.name) as call:
        # Dynamo's frontend needs the base's name first.
        for name in (ask.name, ask.adapter):
            heard = pcm_at(rate) | {"transcription": {"model": name}, "turn_detection": None}
            await call.update(type="transcription", audio={"input": heard})
        await call.say(said)
        await call.commit()
        return (await call.until("transcription.completed"))[-1]["transcript"].strip()


async def transcript(http, ask):
    form = {"model": ask.adapter}
    reply = await http.post(
        "/v1/audio/transcriptions", data=form, files={"file": ask.files["audio"]}
    )
    return reply.json()["text"].strip()


async def assert_equals_merged(reply, model, merged, ask):
    async with engine_for(model, merged) as engine, client_of(engine) as http:
        expected = await from_generate(http, ask)
    assert reply.usage == expected.usage
    if ask.modality == "audio":
        ours, theirs = (np.frombuffer(r.output, "<i2") for r in (reply, expected))
        np.testing.assert_allclose(ours, theirs, atol=2)
    else:
        assert reply == expected


@pytest.fixture(scope="module")
def dynamo(tmp_path_factory):
    kserve = ["--kserve-grpc-server", "--grpc-metrics-port", str(free_port())] * is_isolated()
    with dynamo_frontend(tmp_path_factory.mktemp("discovery"), *kserve) as dynamo:
        yield dynamo


@pytest.fixture(scope="module")
def triton(tmp_path_factory):
    with triton_server(tmp_path_factory.mktemp("repository")) as server:
        yield server


@pytest.mark.parametrize("model", cases(over_http=not is_isolated()))
async def test_a_family_answers_alike_on_every_frontend(model, dynamo, triton, tmp_path):
    family, name = find_family(model), model.rpartition(":")[2].lower()
    asks = [Ask.fitting(name, family, options) for options in OPTION_SETS]
    if "image" in family.output_modalities[1:]:
        drawn = replace(Ask.fitting(name, family, DRAWING), modality="image")
        asks += [drawn, replace(drawn, files={}), replace(asks[0], files={})]
    if "audio" in family.output_modalities[1:] and "speech" in family.tasks:
        spoken = replace(asks[1], modality="audio")
        asks += [spoken, replace(spoken, files={})]
    keys, tuned = {"weights": "tiny"}, _FINE_TUNES.get(model, lambda _: None)(tmp_path)
    if model in ("llama", "whisper"):
        # Real weights are slower, and find no words in a tone.
        files = {kind: recording(espeak(TEXT, "en")) for kind in asks[0].files}
        asks = [replace(asks[0], files=files, options=asks[0].options | {"max_output_tokens": 8})]
    if tuned:
        plain = next((a for a in asks if a.modality == "image" and not a.files), asks[0])
        asks.append(replace(plain, adapter=f"org/{name}-tuned"))
        keys = {"weights": tuned.base, "lora_modules": {asks[-1].adapter: str(tuned.adapter)}}
    (config := tmp_path / "config.yaml").write_text(json.dumps({"model": model} | keys))
    triton.write(name, model, **keys)
    if model == "llama":
        # As for Triton's vLLM backend.
        triton.write(name, model, weights=tuned.base)
        listed = json.dumps(keys["lora_modules"])
        (triton.repository / name / "1" / "multi_lora.json").write_text(listed)
    with dynamo.worker(name, "--config", config) as worker:
        loading = asyncio.ensure_future(asyncio.to_thread(triton.load, name))
        try:
            engine = Engine(parse_config({"model": model} | keys))
            async with engine, client_of(engine, name) as http:
                expected = [await from_generate(http, ask) for ask in asks]
                if is_duplex(family):
                    call = replace(asks[1], modality="audio")
                    whole = np.frombuffer((await from_generate(http, call)).output, "<i2")
                if model == "whisper":
                    heard = await transcript(http, asks[-1])
                    assert heard.startswith(expected[-1].output.decode().strip())
            if tuned:
                assert expected[-1] != expected[asks.index(plain)]
            if tuned and tuned.merged:
                await assert_equals_merged(expected[-1], model, tuned.merged, plain)
            await loading
            worker.wait_for(lambda: f"Registered {name!r}" in worker.log())
            for ask, standalone in zip(asks, expected, strict=True):
                assert standalone.output
                others = [*from_dynamo(dynamo, ask), *from_triton(triton, ask)]
                assert others == [standalone] * len(others)
                assert {reply.usage for reply in others} - {None} == {standalone.usage}
            if model == "whisper":
                assert await live_transcript(dynamo.frontend.port, asks[-1]) == heard
            if is_duplex(family):
                over_dynamo = await live_from_dynamo(dynamo, call, engine.model.sample_rate)
                for heard in (over_dynamo, live_from_triton(triton, call)):
                    np.testing.assert_allclose(np.frombuffer(heard, "<i2"), whole, atol=2)
        finally:
            await asyncio.wait([loading])
            triton.unload(name)
    if "temperature" in asks[0].options or asks[1].modality == "action":
        assert expected[0] != expected[1]


@pytest.mark.parametrize("names", ["+".join(case.id for case in cases(over_http=False))])
def test_so_do_the_families_that_answer_with_tensors(names, request):
    """Dynamo's KServe frontend listens on every interface, so these cases share a namespace."""
    test = f"{request.path}::{test_a_family_answers_alike_on_every_frontend.__name__}"
    chosen = [name for name in names.split("+") if name in request.config.option.keyword]
    run_isolated(test, "-k", " or ".join(chosen))
