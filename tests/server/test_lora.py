"""Choosing, listing and loading adapters on the standalone server."""

import asyncio
import base64
import json

import openai
import pytest
from websockets.asyncio.client import connect

from mstar import AsyncMStarClient
from mstar.errors import RequestError
from tests.support.adapters import write_adapter
from tests.support.checkpoints import greedy
from tests.support.engines import engine_for, wait_until_idle
from tests.support.http import client_of
from tests.support.models import prepared

TEXT, COUNT = "Hello there", 8
CHAT = {"messages": [{"role": "user", "content": TEXT}], "max_tokens": COUNT}


@pytest.fixture(scope="module")
async def served(tiny_llama, tmp_path_factory):
    """The engine, the adapters' folder, and what each merged model answers."""
    folder, models = tmp_path_factory.mktemp("adapters"), {"test": tiny_llama[1]}
    for seed, name in enumerate(("org/a", "b")):
        models[name] = write_adapter(tiny_llama[1], folder / name, seed)
    config = {"lora_modules": {"org/a": str(folder / "org/a")}, "allow_runtime_lora": True}
    async with engine_for("llama", tiny_llama[0], **config) as engine:
        ids = [int(token) for token in prepared(engine.model, TEXT).ids]
        decode = engine.model.tokenizer.decode
        texts = {name: decode(greedy(model, ids, COUNT)) for name, model in models.items()}
        assert len(set(texts.values())) == 3
        yield engine, folder, ids, texts
        await wait_until_idle(engine)


def openai_of(http):
    return openai.AsyncOpenAI(base_url=f"{http.base_url}/v1", api_key="none", max_retries=0)


async def chat(http, model):
    reply = await http.post("/v1/chat/completions", json=CHAT | {"model": model})
    return (
        reply.json()["choices"][0]["message"]["content"] if reply.is_success else reply.status_code
    )


@pytest.mark.parametrize("name", ["test", "org/a"])
async def test_every_text_route_answers_as_the_merged_model(served, name):
    engine, _, ids, texts = served
    async with client_of(engine) as http, AsyncMStarClient(str(http.base_url)) as sdk:
        client, options = openai_of(http), json.dumps({"max_tokens": COUNT})
        whole = await client.chat.completions.create(model=name, n=2, **CHAT)
        stream = await client.chat.completions.create(model=name, stream=True, **CHAT)
        events = [event async for event in stream]
        raw = await client.completions.create(model=name, prompt=ids, max_tokens=COUNT)
        form = {"text": TEXT, "model": name, "model_kwargs": options, "streaming": False}
        generated = (await http.post("/generate", data=form)).json()
        async with connect(f"ws://127.0.0.1:{http.base_url.port}/generate/ws") as socket:
            await socket.send(json.dumps(form))
            sent = []
            while "data" in (frame := json.loads(await socket.recv())):
                sent.append(frame)
        answers = [
            *(choice.message.content for choice in whole.choices),
            "".join(event.choices[0].delta.content for event in events),
            raw.choices[0].text,
            *(
                b"".join(base64.b64decode(chunk["data"]) for chunk in chunks).decode()
                for chunks in (generated["outputs"]["text"], sent)
            ),
            (await sdk.chat(TEXT, model=name, max_tokens=COUNT)).text,
        ]
    assert answers == [texts[name]] * 7
    assert {whole.model, raw.model, generated["model"], *(e.model for e in events)} == {name}


async def test_adapters_are_listed_and_an_unknown_name_is_not_found(served):
    engine, folder, _, texts = served
    async with client_of(engine) as http, AsyncMStarClient(str(http.base_url)) as sdk:
        client = openai_of(http)
        cards = [(card.id, card.parent, card.root) async for card in client.models.list()]
        assert cards == [("test", None, "test"), ("org/a", "test", str(folder / "org/a"))]
        assert (await client.models.retrieve("org/a")).parent == "test"
        assert await sdk.models() == ["test", "org/a"]
        assert await chat(http, None) == await chat(http, "") == texts["test"]
        for asking in (
            client.models.retrieve("org/b"),
            client.chat.completions.create(model="org/b", stream=True, **CHAT),
            client.completions.create(model="org/b", prompt=TEXT),
        ):
            with pytest.raises(openai.NotFoundError, match="did you mean 'org/a'") as refusal:
                await asking
            assert refusal.value.code == "model_not_found"
        with pytest.raises(RequestError, match="unknown model") as refusal:
            await sdk.chat(TEXT, model="org/b")
        assert refusal.value.status == 404


async def test_adapters_come_and_go_behind_the_key(served):
    engine, folder, _, texts = served
    async with client_of(engine, api_key="key") as http:

        async def change(verb, name, **fields):
            body = {"lora_name": name} | fields
            return (await http.post(f"/v1/{verb}_lora_adapter", json=body)).status_code

        a, b = str(folder / "org/a"), str(folder / "b")
        assert [await change("load", "b", lora_path=b), await change("unload", "org/a")] == [
            401
        ] * 2
        http.headers["authorization"] = "Bearer key"
        assert await chat(http, "b") == 404
        twice = await asyncio.gather(*(change("load", "b", lora_path=b) for _ in range(2)))
        assert sorted(twice) == [200, 400]
        for name, fields in [
            ("test", {"lora_path": b}),
            ("", {"lora_path": b}),
            ("c", {}),
            ("c", {"lora_path": str(folder)}),
            ("c", {"lora_path": "/\0"}),
            ("b", {"lora_path": str(folder), "load_inplace": True}),
        ]:
            assert await change("load", name, **fields) == 400, (name, fields)
        assert await chat(http, "b") == texts["b"]
        assert await change("load", "b", lora_path=a, load_inplace=True) == 200
        assert await chat(http, "b") == texts["org/a"]
        assert [await change("unload", name) for name in ("b", "b", "org/a")] == [200, 404, 200]
        # The server has one name again, but the base must not answer for a missing adapter.
        assert await chat(http, "org/a") == 404
        assert await change("load", "org/a", lora_path=a) == 200
        described = (await http.get("/openapi.json")).json()["paths"]["/v1/load_lora_adapter"]
        assert "LoadAdapter" in json.dumps(described)


async def test_without_the_flag_there_are_no_routes_to_load_with(served, monkeypatch):
    engine, folder, *_ = served
    monkeypatch.setattr(engine.config, "allow_runtime_lora", False)
    async with client_of(engine) as http:
        body = {"lora_name": "b", "lora_path": str(folder / "b")}
        for verb in ("load", "unload"):
            assert (await http.post(f"/v1/{verb}_lora_adapter", json=body)).status_code == 404
        assert await chat(http, "b") == 404
