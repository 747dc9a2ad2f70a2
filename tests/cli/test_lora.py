"""The LoRA flags, and an adapter that is served as the model."""

import json
import shutil

import pytest

from mstar.engine import parse_config
from mstar.engine.adapter_base import with_base
from mstar.errors import ConfigError
from tests.checkpoints.folders import edit
from tests.cli.test_check import check  # noqa: F401
from tests.cli.test_hub import launch_of
from tests.support.adapters import write_adapter
from tests.support.checkpoints import greedy
from tests.support.engines import engine_for
from tests.support.http import client_of
from tests.support.hub import mock_hub
from tests.support.in_process import InProcessEngine

CONFIG = "adapter_config.json"
PROMPT = [5, 6, 7, 8]


@pytest.fixture
def tuned(tiny_llama, tmp_path):
    """An adapter's folder, and the merged model."""
    merged = write_adapter(tiny_llama[1], folder := tmp_path / "tuned")
    edit(folder, CONFIG, base_model_name_or_path=str(tiny_llama[0]))
    return folder, merged


async def assert_serves(engine, merged):
    """Under its own name, under any other, and with none."""
    async with engine, client_of(engine) as http:
        assert [card["id"] for card in (await http.get("/v1/models")).json()["data"]] == ["test"]
        for name in ("test", "any", None):
            body = {"model": name, "prompt": PROMPT, "max_tokens": 8}
            reply = (await http.post("/v1/completions", json=body)).json()
            expected = engine.model.tokenizer.decode(greedy(merged, PROMPT, 8))
            assert (reply["choices"][0]["text"], reply["model"]) == (expected, "test")
        return engine.model.tokenizer.chat_template


def test_vllms_flags_are_read(tmp_path):
    (config := tmp_path / "c.yaml").write_text("model: llama\nlora_modules: {a: old, z: kept}\n")
    as_json = json.dumps({"name": "b=", "path": "org/b", "base_model_name": "org/base"})
    flags = ["--enable-lora", "--lora-modules", "a=/x=1,2", as_json, "--lora-modules", "c=./c"]
    got = launch_of("--config", config, *flags, "--max-loras", 2, "--max-lora-rank", 8).config
    assert got.lora_modules == {"a": "/x=1,2", "z": "kept", "b=": "org/b", "c": "./c"}
    assert (got.max_loras, got.max_lora_rank, got.allow_runtime_lora) == (2, 8, False)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--lora-modules", "./a"], "NAME=PATH"),
        (["--lora-modules", "=./a"], "NAME=PATH"),
        (["--lora-modules", '{"name": "a"'], "not valid JSON"),
        (["--lora-modules", '{"name": "a", "paht": "b"}'], "did you mean 'path'"),
        (["--lora-modules", "a=x", "a=y"], "names 'a' twice"),
        (["--lora-modules", "llama=x"], "both named 'llama'"),
        (["--max-loras", "0"], "max_loras: Expected `int` >= 1"),
    ],
)
def test_a_bad_flag_is_named(flags, cause, capsys):
    with pytest.raises((ConfigError, SystemExit)) as refusal:
        launch_of("llama", *flags)
    assert cause in str(refusal.value) + capsys.readouterr().err


async def test_an_adapter_on_a_hub_finds_its_base_and_brings_its_template(
    tiny_llama, tuned, tmp_path
):
    folder, merged = tuned
    edit(folder, CONFIG, base_model_name_or_path="org/base", revision="v1")
    (folder / "chat_template.jinja").write_text(template := "Tuned: {{ messages[-1].content }}")
    (empty := tmp_path / "empty").mkdir()
    repositories = {"org/base": {"main": empty, "v1": tiny_llama[0]}}
    with mock_hub(repositories | {"org/tuned": {"main": empty, "v2": folder}}):
        launch = launch_of("org/tuned", "--revision", "v2", "--cache-dir", tmp_path / "cache")
        assert (launch.name, launch.config.model) == ("org/tuned", "llama")
        launch.config.device, launch.config.heartbeat_timeout_s = "cpu", 600
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("mstar.engine.preflight._build_nodes", lambda *_: None)
            engine = InProcessEngine(launch.config, cache_dir=launch.cache_dir)
            assert await assert_serves(engine, merged) == template


@pytest.mark.parametrize("beside", ["base", "merged"])
async def test_an_adapter_beside_full_weights_is_applied_once(tiny_llama, tuned, beside):
    folder, merged = tuned
    shutil.copytree(tiny_llama[0], folder, dirs_exist_ok=True)
    if beside == "base":
        edit(folder, CONFIG, base_model_name_or_path=None)
    else:
        merged.save_pretrained(folder, max_shard_size="500KB")
    await assert_serves(engine_for("llama", folder), merged)


def test_a_base_that_has_moved_is_asked_for(tiny_llama, tuned):
    (folder, _), base = tuned, str(tiny_llama[0])
    for named, cause in (("/content/base", "'/content/base' is neither"), (None, "names no base")):
        edit(folder, CONFIG, base_model_name_or_path=named)
        with pytest.raises(ConfigError, match=f"{cause}.*--weights BASE"):
            launch_of(folder)
    launch = launch_of(folder, "--weights", base, "--lora-modules", "b=./b")
    config = with_base(launch.config, None)
    assert (launch.name, config.weights) == ("tuned", base)
    assert config.lora_modules == {"": str(folder), "b": "./b"}


def test_an_adapter_is_no_base(tuned, tmp_path):
    second = shutil.copytree(tuned[0], tmp_path / "second")
    edit(second, CONFIG, base_model_name_or_path=str(tuned[0]))
    with pytest.raises(ConfigError, match="holds an adapter too"):
        with_base(parse_config({"model": "llama", "weights": str(second)}), None)


def test_a_named_adapters_own_template_is_pointed_out(tiny_llama, tuned, check, caplog):  # noqa: F811
    flags = "--lora-modules", f"a={tuned[0]}"
    shutil.copy(tiny_llama[0] / "tokenizer_config.json", tuned[0])
    assert (check(str(tiny_llama[0]), *flags)[0], "chat template" in caplog.text) == (0, False)
    (tuned[0] / "chat_template.jinja").write_text("Tuned: {{ messages[-1].content }}")
    check(str(tiny_llama[0]), *flags)
    assert "'a' has its own chat template" in caplog.text


def test_check_reads_the_adapter(tuned, check):  # noqa: F811
    assert "is valid" in check(str(tuned[0]))[1]
    edit(tuned[0], CONFIG, use_dora=True)
    status, _, error = check(str(tuned[0]))
    assert (status, "DoRA" in error) == (2, True)
