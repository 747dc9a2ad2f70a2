"""Every registered family gives the same answers through all three real frontends."""

import asyncio
import base64
import io
import json
import operator
from dataclasses import dataclass, field

import numpy as np
import pytest
import soundfile
from PIL import Image

from mstar.engine import Engine, parse_config
from mstar.errors import ConfigError
from mstar.registry import families, find_family
from tests.support.dynamo import dynamo_frontend
from tests.support.http import client_of
from tests.support.samples import b64, circle, encoded, picture_question, recording, tone
from tests.support.triton import arrays, grpc_stream, triton_server

pytestmark = pytest.mark.slow

TEXT = "Tell me about this. Be brief."
PICTURE, SOUND = encoded(circle("red", (80, 60))), recording(tone(1.5) * tone(1.5, hertz=3))
# Each family gets those that its options have.
OPTION_SETS = [
    {"max_output_tokens": 40, "temperature": 0, "seed": 1},
    {"max_output_tokens": 30, "temperature": 1.5, "top_p": 0.9, "seed": 4, "ignore_eos": True},
]
# What a frontend can see of a family. Those that agree in all of it share a case.
_DECLARED = ("prepare", "run", "options_type", "input_modalities", "output_modalities", "tasks")


def cases():
    sharing = {}
    for name in families():
        try:
            declared = operator.attrgetter(*_DECLARED)(find_family(name))
        except ConfigError:
            # It then fails in a case of its own.
            declared = name
        sharing.setdefault(declared, []).append(name)
    return [pytest.param(names[0], id="+".join(names)) for names in sharing.values()]


@dataclass
class Reply:
    """Text, 16-bit samples or pixels, and the token counts where the route gives them."""

    output: bytes
    usage: tuple[int, int] | None = field(default=None, compare=False)


@dataclass
class Ask:
    name: str
    modality: str
    files: dict[str, bytes]
    text: str
    options: dict

    @classmethod
    def fitting(cls, name, options):
        family = find_family(name)
        takes, known = family.input_modalities, family.options_type.__struct_fields__
        files = {
            kind: file for kind, file in {"image": PICTURE, "audio": SOUND}.items() if kind in takes
        }
        # A recogniser would take the text for a hint.
        text = "" if "transcription" in family.tasks or "text" not in takes else TEXT
        options = {key: value for key, value in options.items() if key in known}
        return cls(name, family.output_modalities[0], files, text, options)


def pixels(png):
    return np.array(Image.open(io.BytesIO(png))).tobytes()


def counts(usage):
    return usage["prompt_tokens"], usage["completion_tokens"]


async def from_generate(http, ask):
    form = {
        "text": ask.text,
        "output_modalities": ask.modality,
        "model_kwargs": json.dumps(ask.options),
    }
    files = [("files", (kind, file)) for kind, file in ask.files.items()] or [
        ("streaming", (None, "true"))
    ]
    response = await http.post("/generate", data=form, files=files, timeout=300)
    assert response.is_success, response.text
    lines = [json.loads(line) for line in response.text.splitlines()]
    pieces = [base64.b64decode(line["data"]) for line in lines if line["data"]]
    output = b"".join(map(pixels, pieces) if ask.modality == "image" else pieces)
    return Reply(output, counts(lines[-1]["metadata"]["usage"]))


def from_dynamo(http, ask):
    def post(route, **body):
        response = http.post(route, json={"model": ask.name} | body, timeout=300)
        assert response.is_success, response.text
        return response

    if ask.modality == "audio":
        wav = post("/v1/audio/speech", input=ask.text, response_format="wav", **ask.options).content
        return [Reply(soundfile.read(io.BytesIO(wav), dtype="int16")[0].tobytes())]
    if ask.modality == "image":
        source = f"data:image/png;base64,{b64(PICTURE)}" if ask.files else None
        made = post(
            "/v1/images/generations", prompt=ask.text, input_reference=source, **ask.options
        )
        return [Reply(pixels(base64.b64decode(made.json()["data"][0]["b64_json"])))]
    assert ask.modality == "text", "ask this family through Dynamo's KServe frontend"
    content = picture_question(PICTURE, "")[0]["content"][:1] if "image" in ask.files else []
    if "audio" in ask.files:
        content.append(
            {"type": "input_audio", "input_audio": {"data": b64(SOUND), "format": "wav"}}
        )
    content += [{"type": "text", "text": ask.text}] * bool(ask.text)
    body = dict(ask.options, messages=[{"role": "user", "content": content if ask.files else TEXT}])
    body["max_tokens"] = body.pop("max_output_tokens")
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


def from_triton(server, ask):
    inputs = ask.files | {"text_input": ask.text, "sampling_parameters": ask.options}
    inputs |= {"return_num_input_tokens": True, "return_num_output_tokens": True}
    if ask.modality == "text":
        inputs["apply_chat_template"] = True

    def joined(responses):
        parts = [r[key] for r in responses if (key := f"{ask.modality}_output") in r]
        output = b"".join(part[0] if part.dtype == object else part.tobytes() for part in parts)
        made = sum(response["num_output_tokens"].item() for response in responses)
        return Reply(output, (responses[-1]["num_input_tokens"].item(), made))

    with grpc_stream(server, ask.name, **inputs, stream=True) as responses:
        streamed = joined(list(map(arrays, responses)))
    return [streamed, joined([server.infer(f"{ask.name}_unary", inputs)])]


@pytest.fixture(scope="module")
def dynamo(tmp_path_factory):
    with dynamo_frontend(tmp_path_factory.mktemp("discovery")) as dynamo:
        yield dynamo


@pytest.fixture(scope="module")
def triton(tmp_path_factory):
    with triton_server(tmp_path_factory.mktemp("repository")) as server:
        yield server


@pytest.mark.parametrize("name", cases())
async def test_a_family_answers_alike_on_every_frontend(name, dynamo, triton, tmp_path):
    asks = [Ask.fitting(name, options) for options in OPTION_SETS]
    (config := tmp_path / "config.yaml").write_text(f"model: {name}\nweights: tiny\n")
    triton.write(name, name)
    with dynamo.worker(name, "--config", config) as worker:
        loading = asyncio.ensure_future(asyncio.to_thread(triton.load, name))
        try:
            engine = Engine(parse_config({"model": name, "weights": "tiny"}))
            async with engine, client_of(engine) as http:
                expected = [await from_generate(http, ask) for ask in asks]
            await loading
            dynamo.wait_until_listed(name, worker)
            for ask, standalone in zip(asks, expected, strict=True):
                assert standalone.output
                others = [*from_dynamo(dynamo.http, ask), *from_triton(triton, ask)]
                assert others == [standalone] * len(others)
                assert {reply.usage for reply in others} - {None} == {standalone.usage}
        finally:
            await asyncio.wait([loading])
            triton.unload(name)
    if "temperature" in asks[0].options:
        assert expected[0] != expected[1]
