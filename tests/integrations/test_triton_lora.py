"""Triton's ways to name adapters. test_parity.py runs them in the real server."""

import asyncio
import json

import numpy as np
import pytest

from mstar.engine import parse_config
from mstar.errors import BadRequest, ConfigError, NotFound
from mstar.integrations.kserve.service import Inference, Service
from mstar.integrations.triton import multi_lora
from mstar.integrations.triton.parameters import arguments_from
from tests.support.adapters import write_adapter
from tests.support.engines import engine_for, pretend_adapters


def strings(**texts):
    return {name: np.array([text.encode()], object) for name, text in texts.items()}


async def test_lora_name_goes_in_either_place_and_holds_for_a_sequence(monkeypatch):
    async with engine_for("tests.toys.studio:Mirror", "tiny") as engine:
        with pytest.raises(NotFound):
            await anext(
                Service(engine).answer(Inference(strings(text_input="x"), {"lora_name": "a"}))
            )
        used, service = pretend_adapters(engine, monkeypatch, "a", "7"), Service(engine)

        async def send(sequence, parameters, inputs=(), **rest):
            inference = Inference(strings(**dict(inputs)), parameters, sequence, **rest)
            return [response async for response in service.answer(inference)]

        await send(1, {"lora_name": "7"}, starts=True)
        with pytest.raises(BadRequest, match="only the first request"):
            await send(1, {"lora_name": "a"})
        await send(1, {"lora_name": "7"})
        await send(1, {}, ends=True)
        whole = {"starts": True, "ends": True}
        await send(2, {}, {"sampling_parameters": '{"lora_name": "a"}'}, **whole)
        await send(3, {}, {"sampling_parameters": '{"lora_name": null}'}, **whole)
        with pytest.raises(BadRequest, match="different adapters"):
            await send(4, {"lora_name": "7"}, adapter="a", **whole)
        assert used == ["7", "a", None]


def test_config_pbtxt_takes_the_flags(tmp_path):
    parameters = {"lora_modules": "a=/a b=org/b", "enable_lora": "true", "max_lora_rank": "16"}
    read = arguments_from(parameters, tmp_path)
    assert [(m.name, m.path) for m in read.lora_modules] == [("a", "/a"), ("b", "org/b")]
    with pytest.raises(ConfigError, match="'a' is in both"):
        multi_lora.with_adapters(
            parse_config({"model": "m", "lora_modules": {"a": "x"}}), {"a": "y"}
        )


async def test_the_engine_follows_the_file(tiny_llama, tmp_path, monkeypatch, caplog):
    async def write(content, settled):
        (unfinished := tmp_path / "next").write_text(content)
        unfinished.replace(tmp_path / "multi_lora.json")
        async with asyncio.timeout(30):
            while not settled():  # noqa: ASYNC110
                await asyncio.sleep(0.01)

    one, two = str(tmp_path / "one"), str(tmp_path / "two")
    for seed, folder in enumerate((one, two)):
        write_adapter(tiny_llama[1], folder, seed)
    monkeypatch.setattr(multi_lora, "_POLL_SECONDS", 0.01)
    config = {"lora_modules": {"a": one, "own": one}, "allow_runtime_lora": True}
    async with engine_for("llama", tiny_llama[0], **config) as engine:
        (tmp_path / "multi_lora.json").write_text(json.dumps({"a": one}))
        following = asyncio.create_task(multi_lora.follow_multi_lora(engine, tmp_path, {"a": one}))
        await write("{", lambda: "stay as they are" in caplog.text)
        assert engine.adapters == {"a": one, "own": one}
        listed = {"a": "two", "b": "one", "own": "two", "bad": "/none"}
        expected = {"a": two, "b": one, "own": one}
        await write(
            json.dumps(listed),
            lambda: engine.adapters == expected and caplog.text.count("Cannot load") == 2,
        )
        await write("{}", lambda: engine.adapters == {"own": one})
        following.cancel()
    assert caplog.text.count("stay as they are") == 1
