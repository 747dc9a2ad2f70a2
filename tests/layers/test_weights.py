import copy
from typing import ClassVar

import httpx
import pytest
import torch
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError
from safetensors.torch import save_file

from mstar.engine.download import fetch, resolve_weights
from mstar.errors import StartupError
from mstar.graph import Checkpoint, Model
from mstar.layers import FusedLinear, Weights

GOOD = {"m.a.weight": torch.ones(2, 3), "m.b.weight": torch.eye(3), "m.b.bias": torch.ones(3)}


def load(folder, tensors):
    save_file(tensors, folder / "model.safetensors")
    module = torch.nn.ModuleDict({"fused": FusedLinear(3, {"a": 2, "b": 3}, bias=["b"])})
    weights = Weights(Checkpoint(folder), torch.device("cpu"), torch.float32)
    return weights.load(module, {"^": "m."}, ignore=("other.",))["fused"]


def test_parts_are_fused_and_other_nodes_weights_ignored(tmp_path):
    fused = load(tmp_path, GOOD | {"other.weight": torch.ones(1)})
    assert fused(torch.tensor([[1.0, 2, 3]])).tolist() == [[6, 6, 2, 3, 4]]


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        (dict(list(GOOD.items())[:2]), "lacks weights: m.b.bias"),
        (GOOD | {"m.a.bias": torch.ones(2)}, "unexpected weights: m.a.bias"),
        (GOOD | {"m.b.bias": torch.ones(1)}, r"shape \[1\], but the config implies \[3\]"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(tmp_path, tensors, message):
    with pytest.raises(StartupError, match=message):
        load(tmp_path, tensors)


def convolutions():
    return torch.nn.Sequential(torch.nn.Conv1d(2, 3, 3), torch.nn.ConvTranspose1d(3, 1, 4))


def weights_in(folder):
    return Weights(Checkpoint(folder), torch.device("cpu"), torch.float32)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin"])
@pytest.mark.parametrize(
    "normalise", [torch.nn.utils.weight_norm, torch.nn.utils.parametrizations.weight_norm]
)
def test_weight_norm_is_folded(tmp_path, file, normalise):
    trained, x = convolutions(), torch.randn(1, 2, 9)
    for layer in trained:
        for parameter in normalise(layer).parameters():
            parameter.data.normal_()
    (tmp_path / "codec").mkdir()
    save = save_file if file.endswith("safetensors") else torch.save
    save(trained.state_dict(), tmp_path / "codec" / file)
    loaded = weights_in(tmp_path).part("codec").load(convolutions())
    torch.testing.assert_close(loaded(x), trained(x))


@pytest.mark.parametrize("is_archive", [True, False])
def test_a_named_file_may_nest_its_state_dicts(tmp_path, is_archive):
    trained = convolutions()
    saved = {
        "0": torch.nn.DataParallel(copy.deepcopy(trained[0])).state_dict(),
        "1": trained[1].state_dict(),
    }
    torch.save(saved, tmp_path / "net.pth", _use_new_zipfile_serialization=is_archive)
    loaded = weights_in(tmp_path).load(convolutions(), file="net.pth")
    torch.testing.assert_close(loaded.state_dict(), trained.state_dict())


def test_a_pickle_of_anything_but_tensors_is_refused(tmp_path):
    path = tmp_path / "pytorch_model.bin"
    for write, message in [
        (lambda: torch.save(convolutions(), path), "not a file of plain tensors"),
        (lambda: torch.save({"epoch": 3}, path), "not a dictionary of tensors"),
        (lambda: path.write_bytes(path.read_bytes()[:99]), "cannot read"),
        (lambda: path.write_bytes(b""), "cannot read"),
        (path.unlink, "has no weights"),
    ]:
        write()
        with pytest.raises(StartupError, match=message):
            weights_in(tmp_path).load(convolutions())


class TwoRepositories(Model):
    companions: ClassVar = {"codec": "owner/codec"}
    extra_files = ("voices/*.pt", "codec/pytorch_model.bin")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Stands in for Hugging Face, and records the patterns last asked of each repository."""
    asked = {}

    def snapshot_download(repository, allow_patterns, **_):
        asked[repository] = allow_patterns
        Checkpoint(tmp_path / repository).write("config.json", {"from": repository})
        return tmp_path / repository

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    return asked


def test_a_mirror_that_lacks_its_latest_commit_is_read_file_by_file(tmp_path, monkeypatch):
    def snapshot_download(repository, **_):
        response = httpx.Response(404, request=httpx.Request("GET", "http://127.0.0.1"))
        raise LocalEntryNotFoundError("no snapshot") from HfHubHTTPError("", response=response)

    def hf_hub_download(repository, name, **_):
        Checkpoint(tmp_path).write(name, {})
        return str(tmp_path / name)

    listed = ["codec/config.json", "model.safetensors", "flax_model.msgpack"]
    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", hf_hub_download)
    monkeypatch.setattr("huggingface_hub.list_repo_files", lambda *_, **__: listed)
    checkpoint = fetch("owner/main", None)
    assert [checkpoint.has(name) for name in listed] == [True, True, False]


@pytest.mark.parametrize("prefix", ["", "random:"])
def test_a_companion_appears_as_a_subfolder(tmp_path, hub, prefix):
    checkpoint = resolve_weights(TwoRepositories, f"{prefix}owner/main", tmp_path / "new", None)
    assert checkpoint.read("config.json", dict) == {"from": "owner/main"}
    assert checkpoint.part("codec").read("config.json", dict) == {"from": "owner/codec"}
    assert checkpoint.part("codec").random == bool(prefix)
    assert ("voices/*.pt" in hub["owner/main"]) == (not prefix)
    assert ("pytorch_model.bin" in hub["owner/codec"]) == (not prefix)


@pytest.mark.parametrize("prefix", ["", "random:"])
def test_a_subfolder_takes_the_place_of_a_companion(tmp_path, hub, prefix):
    for name in ("config.json", "codec/config.json"):
        Checkpoint(tmp_path / "own").write(name, {"from": name})
    checkpoint = resolve_weights(TwoRepositories, f"{prefix}{tmp_path}/own", tmp_path / "new", None)
    assert checkpoint.part("codec").read("config.json", dict) == {"from": "codec/config.json"}
    assert not hub
