"""The weights are those that transformers would load from the same folder."""

import shutil
from fnmatch import fnmatch

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file

from mstar.engine.download import fetch
from mstar.errors import StartupError
from mstar.graph import Checkpoint
from tests.checkpoints.folders import CLASSES, edit, fresh_model, our_decoder, theirs, write_configs

SINGLE, BIN = "model.safetensors", "pytorch_model.bin"


def assert_same_head(folder, family="llama", reference=None):
    model = theirs(reference or folder, family)
    model = getattr(model, "thinker", model)
    head = model.get_output_embeddings()
    hidden, decoder = torch.randn(2, head.in_features), our_decoder(folder, family)
    torch.testing.assert_close(decoder.logits(hidden), head(hidden))
    ids = torch.arange(200)
    torch.testing.assert_close(decoder.embed_tokens(ids), model.get_input_embeddings()(ids))


def tie(folder, tied):
    config = Checkpoint(folder).read("config.json", dict)
    inner = config.get("thinker_config", config)
    for part in (inner, inner.get("text_config", {})):
        part["tie_word_embeddings"] = tied
    Checkpoint(folder).write("config.json", config)


@pytest.mark.parametrize("family", CLASSES)
def test_a_stored_head_wins_over_a_tied_config(tmp_path, family):
    write_configs(tmp_path, family, pad_token_id=0)
    tie(tmp_path, False)
    fresh_model(tmp_path, family).save_pretrained(tmp_path)
    # Saving replaced Whisper's generation config.
    write_configs(tmp_path, family, pad_token_id=0)
    tie(tmp_path, True)
    loaded = getattr(loaded := theirs(tmp_path, family), "thinker", loaded)
    assert not loaded.get_output_embeddings().weight.equal(loaded.get_input_embeddings().weight)
    assert_same_head(tmp_path, family)


@pytest.fixture
def tensors(tmp_path):
    """Of a Llama in `tmp_path`."""
    write_configs(tmp_path, "llama")
    fresh_model(tmp_path, "llama").save_pretrained(tmp_path)
    return {name: tensor.clone() for name, tensor in load_file(tmp_path / SINGLE).items()}


@pytest.mark.parametrize("dropped", ["lm_head.weight", "model.embed_tokens.weight", None])
def test_a_tied_matrix_is_held_once_under_whichever_name(tmp_path, tensors, dropped):
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    save_file({k: v for k, v in tensors.items() if k != dropped}, tmp_path / SINGLE)
    edit(tmp_path, tie_word_embeddings=True)
    assert_same_head(tmp_path)
    assert not list(our_decoder(tmp_path, "llama").lm_head.shards("lm_head"))


def save_as(folder, tensors, name, sharded):
    (folder / SINGLE).unlink()
    stem, suffix = name.split(".")
    files = {
        key: f"{stem}-0000{n % 2 + 1}-of-00002.{suffix}" if sharded else name
        for n, key in enumerate(tensors)
    }
    for file in set(files.values()):
        part = {key: tensors[key] for key in files if files[key] == file}
        (torch.save if suffix == "bin" else save_file)(part, folder / file)
    if sharded:
        Checkpoint(folder).write(f"{name}.index.json", {"metadata": {}, "weight_map": files})
    return set(files.values())


def add_strays(folder, tensors):
    for name in ("model_old", "consolidated"):
        save_file({k: -v for k, v in tensors.items()}, folder / f"{name}.safetensors")
    save_file({"lora_A.weight": torch.ones(2, 2)}, folder / "adapter_model.safetensors")
    torch.save({"lr": 0.1}, folder / "training_args.bin")


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("name", [SINGLE, BIN])
def test_only_the_models_own_files_are_fetched_and_read(
    tmp_path, tmp_path_factory, tensors, monkeypatch, name, sharded
):
    def snapshot_download(repository, allow_patterns, cache_dir, revision):
        for path in tmp_path.iterdir():
            if any(fnmatch(path.name, pattern) for pattern in allow_patterns):
                shutil.copy(path, cache_dir)
        return cache_dir

    own = save_as(tmp_path, tensors, name, sharded)
    add_strays(tmp_path, tensors)
    if name == SINGLE:
        torch.save({k: -v for k, v in tensors.items()}, tmp_path / BIN)
    assert_same_head(tmp_path)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    fetched = fetch("owner/name", tmp_path_factory.mktemp("hub")).folder
    assert {path.name for path in fetched.iterdir() if path.suffix != ".json"} == own
    assert_same_head(fetched, reference=tmp_path)


def test_shards_with_no_index_are_told_from_strays(tmp_path, tensors):
    save_as(tmp_path, tensors, SINGLE, sharded=True)
    add_strays(tmp_path, tensors)
    (tmp_path / f"{SINGLE}.index.json").unlink()
    embedding = our_decoder(tmp_path, "llama").embed_tokens.weight
    assert embedding.equal(tensors["model.embed_tokens.weight"])
    save_file(tensors, tmp_path / "model-00001-of-00001.safetensors")
    with pytest.raises(StartupError, match="remove the stray file"):
        our_decoder(tmp_path, "llama")


@pytest.mark.parametrize(
    ("name", "value", "dtype"),
    [
        ("model.layers.1.mlp.up_proj.weight", torch.nan, torch.float32),
        ("model.norm.weight", -torch.inf, torch.bfloat16),
        ("lm_head.weight", 1e6, torch.float16),
    ],
)
def test_a_weight_that_is_not_finite_is_named(tmp_path, tensors, name, value, dtype):
    tensors[name].view(-1)[-3] = value
    save_file(tensors, tmp_path / SINGLE)
    with pytest.raises(StartupError, match=f"{name} holds NaN or infinity"):
        our_decoder(tmp_path, "llama", dtype)


@pytest.mark.parametrize("name", [SINGLE, BIN])
def test_a_damaged_file_is_named(tmp_path, tensors, name):
    shard = min(save_as(tmp_path, tensors, name, sharded=True))
    for file in ("config.json", f"{name}.index.json", shard):
        whole = (path := tmp_path / file).read_bytes()
        pointer = b"version https://git-lfs.github.com/spec/v1\n"
        for damaged in (
            b"",
            b"[]",
            pointer,
            whole[:5],
            whole[: len(whole) // 2],
            bytes(len(whole)),
        ):
            path.write_bytes(damaged)
            with pytest.raises(StartupError, match=file):
                our_decoder(tmp_path, "llama")
        path.write_bytes(whole)
    (tmp_path / shard).unlink()
    with pytest.raises(StartupError, match=shard):
        our_decoder(tmp_path, "llama")
