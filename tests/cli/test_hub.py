"""Checkpoints on a hub: their revisions, and refusals that come before the download."""

import asyncio
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from mstar.cli.main import build_parser
from mstar.engine import load_config, parse_config
from mstar.engine.download import resolve_weights
from mstar.errors import ConfigError, StartupError
from mstar.graph import Model
from mstar.launch import resolve_launch
from tests.checkpoints.folders import edit, theirs
from tests.cli.test_check import check  # noqa: F401
from tests.support.adapters import write_adapter
from tests.support.checkpoints import greedy
from tests.support.engines import reply_to
from tests.support.hub import commit_of, mock_hub
from tests.support.in_process import InProcessEngine

ID = "owner/model-0.5B"


@pytest.fixture
def hub(tiny_llama, tmp_path):
    """Its `folder` is the revision "refs/pr/1", and "main" is of a model that no family serves."""
    folder = shutil.copytree(tiny_llama[0], tmp_path / "pr")
    (main := tmp_path / "main").mkdir()
    edit(main, model_type="abacus")
    with mock_hub({ID: {"main": main, "refs/pr/1": folder}}) as hub:
        hub.folder, hub.cache = folder, tmp_path / "cache"
        hub.flags = ["--revision", "refs/pr/1", "--cache-dir", hub.cache]
        yield hub


def launch_of(*arguments):
    return resolve_launch(build_parser().parse_args(["serve", *map(str, arguments)]))


def engine_of(hub):
    config = parse_config({"model": "llama", "weights": ID, "device": "cpu"})
    config.revision, config.heartbeat_timeout_s = "refs/pr/1", 600
    return InProcessEngine(config, cache_dir=hub.cache)


def weights_fetched(hub):
    return [name for name in hub.downloads if name.endswith(".safetensors")]


async def test_every_file_comes_from_the_revision(hub, tiny_llama, monkeypatch):
    checked = []
    monkeypatch.setattr("mstar.engine.preflight._build_nodes", lambda *_: checked.append(True))
    hub.repositories[ID]["main"] = tiny_llama[0]
    for path in hub.folder.glob("*.safetensors"):
        save_file({name: torch.flip(w, [0]) for name, w in load_file(path).items()}, path)
    edit(hub.folder, "tokenizer_config.json", chat_template="new {{ messages[0].content }}")
    for _ in range(2):
        async with engine_of(hub) as engine:
            reply = await reply_to(engine, raw=[5, 6, 7], max_output_tokens=6)
            assert engine.model.tokenizer.chat_template.startswith("new")
    assert reply.token_ids == greedy(theirs(hub.folder, "llama"), [5, 6, 7], 6)
    assert reply.token_ids != greedy(tiny_llama[1], [5, 6, 7], 6)
    # With the weights in the cache, the second start spends no time on checking first.
    assert len(checked) == 1


def test_a_companion_keeps_its_own_revision(hub, tiny_llama, tmp_path):
    class Family(Model):
        companions = {"codec": "owner/codec"}  # noqa: RUF012

    hub.repositories["owner/codec"] = {"main": tiny_llama[0]}
    joined = resolve_weights(Family, ID, tmp_path / "new", hub.cache, False, "refs/pr/1").folder
    assert (joined / "config.json").readlink().parent.name == commit_of(hub.folder)
    assert (joined / "codec").readlink().name == commit_of(tiny_llama[0])


async def test_the_revision_comes_from_the_flag_or_the_config(hub, tmp_path):
    (config := tmp_path / "c.yaml").write_text(f"{{model: llama, weights: {ID}, revision: v1}}")
    assert launch_of("--config", config).config.revision == "v1"
    assert launch_of("--config", config, "--weights", f"random:{ID}").config.revision == "v1"
    assert launch_of("--config", config, "--weights", "tiny").config.revision is None
    assert launch_of(ID, "--config", config, *hub.flags).config.revision == "refs/pr/1"
    with pytest.raises(ConfigError, match="has no revision 'v1'"):
        launch_of(ID, "--config", config, "--cache-dir", hub.cache)
    for model in ([hub.folder], ["llama", "--weights", hub.folder], ["llama", "--weights", "tiny"]):
        with pytest.raises(ConfigError, match="only a Hugging Face id has revisions"):
            launch_of(*model, *hub.flags)
    words = ["triton", "init", ID, tmp_path, "--served-model-name", "m", *hub.flags]
    arguments = build_parser().parse_args(list(map(str, words)))
    await arguments.run(arguments)
    assert load_config(tmp_path / "m" / "mstar.yaml").revision == "refs/pr/1"


def test_check_takes_an_id_or_a_folder(hub, check):  # noqa: F811
    status, out, _ = check(ID, *hub.flags)
    assert (status, out.splitlines()[0]) == (0, "Family: llama")
    assert check(str(hub.folder))[1] == out.replace(ID, str(hub.folder))
    for arguments, cause in [
        ([ID], "abacus"),
        ([ID, "--revision", "v9"], "has no revision 'v9'"),
        (["llama", "--weights", ID, "--revision", "v9"], "has no revision 'v9'"),
        (["owner/nothing"], "owner/nothing"),
    ]:
        status, out, error = check(*arguments, "--cache-dir", hub.cache)
        assert (status, out, cause in error) == (2, "", True), error
    assert not weights_fetched(hub)


@pytest.mark.parametrize(
    ("file", "changes", "cause"),
    [
        ("config.json", {"quantization_config": {"quant_method": "hqq"}}, "quantiz"),
        ("config.json", {"vocab_size": 300}, "embedding only 300"),
        ("config.json", {"architectures": ["LlamaForSequenceClassification"]}, "not generate"),
        ("generation_config.json", {"num_beams": 4}, "num_beams"),
        ("tokenizer_config.json", {"chat_template": "{% for %}"}, "broken at line 1"),
        # Only the network's own code knows of this one.
        pytest.param(
            "config.json",
            {"rope_parameters": {"rope_type": "spiral", "rope_theta": 1e4}},
            "spiral",
            marks=pytest.mark.slow,
        ),
    ],
)
async def test_a_refusal_comes_before_the_weights(hub, check, file, changes, cause):  # noqa: F811
    edit(hub.folder, file, **changes)
    with pytest.raises(StartupError, match=cause):
        await engine_of(hub).start()
    status, _, error = await asyncio.to_thread(check, ID, *hub.flags)
    assert (status, cause in error) == (2, True), error
    assert "config.json" in hub.downloads
    assert not weights_fetched(hub)


async def test_an_adapters_template_is_checked_before_its_base_is_fetched(
    hub, tiny_llama, tmp_path
):
    write_adapter(tiny_llama[1], adapter := tmp_path / "adapter", merge=False)
    edit(adapter, "adapter_config.json", base_model_name_or_path=ID, revision="refs/pr/1")
    (adapter / "chat_template.jinja").write_text("{% for %}")
    with pytest.raises(StartupError, match="broken at line 1"):
        await launch_of(adapter, "--cache-dir", hub.cache).engine().start()
    assert not weights_fetched(hub)
