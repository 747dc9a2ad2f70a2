"""Ordinary files are understood, and input past a limit is refused, on every way in."""

import asyncio
import base64
import functools
import io
import json

import httpx
import msgspec
import numpy as np
import pytest
from PIL import Image
from websockets.sync.client import connect

from mstar.errors import BadRequest
from mstar.server.routes import openpi_codec
from tests.integrations import ordinary_files as shared
from tests.media.saved import heic, quadrants, sound_in
from tests.support.engines import engine_for, wait_until_idle
from tests.support.http import client_of
from tests.support.samples import b64, encoded

CHAT, HEARD, EDITS = "/v1/chat/completions", "/v1/audio/transcriptions", "/v1/images/edits"


def in_a_thread(test):
    """The servers run on the tests' own loop, which a blocking client would stop."""

    @functools.wraps(test)
    async def run(**fixtures):
        await asyncio.to_thread(test, **fixtures)

    return run


def served(model):
    @pytest.fixture(scope="module")
    async def fixture(tmp_path_factory):
        uploads = tmp_path_factory.mktemp("outside") / "in" / "uploads"
        uploads.mkdir(parents=True)
        async with (
            engine_for(model, "tiny") as engine,
            client_of(engine, upload_dir=uploads) as http,
        ):
            with httpx.Client(base_url=http.base_url, timeout=60, trust_env=False) as client:
                client.engine, client.uploads = engine, uploads
                yield client
            await wait_until_idle(engine)

    return fixture


studio, smolvlm = served("tests.toys.studio:Studio"), served("smolvlm")


def chat(http, *content, **fields):
    return http.post(CHAT, json={"messages": [{"role": "user", "content": content}]} | fields)


def part(modality, file):
    return {"type": f"{modality}_url", f"{modality}_url": {"url": f"data:;base64,{b64(file)}"}}


def refused(response):
    assert response.status_code == 400, response.text
    return response.text


def over_socket(http, frame, path="/generate/ws"):
    """The first error that the frame brings."""
    with connect(f"ws://127.0.0.1:{http.base_url.port}{path}", proxy=None) as socket:
        socket.send(frame)
        while "error" not in (reply := str(socket.recv(60))):
            pass
        return reply


@in_a_thread
def test_photos_arrive_upright_and_on_white(studio):
    def edit(file):
        [made] = studio.post(EDITS, data={"prompt": "Hi"}, files={"image": file}).json()["data"]
        return np.array(Image.open(io.BytesIO(base64.b64decode(made["b64_json"]))))

    shared.check_photos(edit)


@in_a_thread
def test_a_number_in_a_form_stays_text_for_an_option_that_takes_text(studio):
    form, picture = {"prompt": "Hi", "voice": "7"}, encoded(quadrants())
    for path, files in ((EDITS, {"image": picture}), (HEARD, {"file": sound_in("mp4", "aac")})):
        assert "unknown voice '7'" in refused(studio.post(path, data=form, files=files))


@in_a_thread
def test_recordings_of_every_format_are_heard(studio):
    shared.check_recordings(lambda file: studio.post(HEARD, files={"file": file}).json()["text"])


@in_a_thread
def test_a_video_with_a_frame_missing_gives_the_others(smolvlm):
    def count_tokens(file):
        reply = chat(smolvlm, part("video", file), video_fps=10, max_tokens=1)
        return reply.json()["usage"]["prompt_tokens"]

    shared.check_short_video(count_tokens)


@in_a_thread
def test_characters_split_across_tokens_arrive_whole(smolvlm):
    lines = chat(smolvlm, {"type": "text", "text": "Hi"}, stream=True, **shared.SAYING_IT).text
    events = [json.loads(line[6:]) for line in lines.split("\n") if line.startswith("data: {")]
    shared.check_split_characters(event["choices"][0]["delta"]["content"] for event in events)


@in_a_thread
def test_a_files_name_decides_nothing_and_leads_nowhere(studio):
    # Large enough to be kept in the upload folder while it arrives.
    files = {
        encoded(quadrants((900, 600)), "BMP"): "900x600 picture",
        heic(quadrants()): "96x64 picture",
        sound_in("webm", "libopus"): "8000 samples",
    }
    names = [
        "IMG_01.JPG",
        "clip.MP4",
        "noextension",
        "été 日本.png",
        "../../up.wav",
        "C:\\a\\b.gif",
    ]
    for name in names:
        uploads = [("files", (name, file, "text/plain")) for file in files]
        reply = studio.post("/generate", files=uploads, data={"streaming": "false"}).json()
        text = b"".join(base64.b64decode(entry["data"]) for entry in reply["outputs"]["text"])
        assert text.decode() == ", ".join(files.values())
    assert [path for path in studio.uploads.parents[1].rglob("*") if path.is_file()] == []
    assert "'../été.png'" in refused(
        studio.post("/generate", files={"files": ("../été.png", b"?")})
    )


@in_a_thread
def test_oversized_files_are_refused_on_every_route(studio):
    def to_its_own_route(modality, file):
        if modality == "audio":
            return refused(studio.post(HEARD, files={"file": file}))
        return refused(studio.post(EDITS, data={"prompt": "Hi"}, files={"image": file}))

    for refusal in (
        to_its_own_route,
        lambda modality, file: refused(chat(studio, part(modality, file))),
        lambda _, file: refused(studio.post("/generate", files={"files": file})),
        lambda _, file: over_socket(studio, msgspec.msgpack.encode({"files": [{"data": file}]})),
    ):
        shared.check_oversized_files(refusal)


@in_a_thread
def test_a_huge_prompt_is_refused_on_every_route(smolvlm):
    for refusal in (
        lambda text: refused(chat(smolvlm, {"type": "text", "text": text})),
        lambda text: refused(smolvlm.post("/v1/completions", json={"prompt": text})),
        lambda text: refused(smolvlm.post("/generate", files={"text": (None, text)})),
        lambda text: over_socket(smolvlm, json.dumps({"text": text})),
    ):
        shared.check_refused("cannot fit in 4096 tokens", refusal, shared.HUGE_PROMPT)
    assert smolvlm.post("/generate", data={"text": shared.HUGE_PROMPT}).status_code == 413


def test_a_prompt_far_past_a_long_context_is_not_tokenized_whole(smolvlm, monkeypatch):
    tokenizer, lengths = smolvlm.engine.model.tokenizer, []
    backend, batch = tokenizer.backend, tokenizer.backend.encode_batch_fast

    class Watched:
        encode = backend.encode

        def encode_batch_fast(texts, **options):
            lengths.append(len(texts[0]))
            return batch(texts, **options)

    monkeypatch.setattr(tokenizer, "backend", Watched)
    # As in a vocabulary with tokens for runs of spaces.
    monkeypatch.setattr(tokenizer, "_longest_token", 256)
    with pytest.raises(BadRequest, match="cannot fit in 50000 tokens"):
        tokenizer.encode(shared.HUGE_PROMPT, limit=50_000)
    assert sum(lengths) < 100_000
    assert len(tokenizer.encode("<end_of_utterance>" * 5000, limit=5000)) == 5000


@pytest.mark.parametrize(
    ("value", "cause"),
    [(shared.DEEP, "128 levels deep"), ([[]] * 1_000_000, "more than 1,000,000")],
    ids=["deep", "wide"],
)
@in_a_thread
def test_deep_or_wide_documents_are_refused_on_every_route(studio, value, cause):
    text, packed = msgspec.json.encode({"seed": value}), msgspec.msgpack.encode({"seed": value})
    for path in (CHAT, "/v1/completions", "/v1/audio/speech", "/v1/images/generations", EDITS):
        reply = studio.post(path, content=text, headers={"content-type": "application/json"})
        assert cause in refused(reply)
    form = {"text": (None, "Hi"), "model_kwargs": (None, text)}
    assert cause in refused(studio.post("/generate", files=form))
    for path, upload in ((HEARD, "file"), (EDITS, "image")):
        form = {upload: b"?", "prompt": (None, "Hi"), "seed": (None, text)}
        assert "got `str`" in refused(studio.post(path, files=form))
    assert cause in over_socket(studio, text.decode())
    assert cause in over_socket(studio, packed)
    assert cause in over_socket(studio, text.decode(), "/v1/realtime")
    with pytest.raises(BadRequest, match=cause):
        openpi_codec.decode(packed)


@in_a_thread
def test_a_list_of_names_has_a_limit(studio):
    form = {"text": (None, "Hi"), "output_modalities": (None, "," * 2**22)}
    assert "may have 1024 entries" in refused(studio.post("/generate", files=form))
