import sys

import httpx
import huggingface_hub
import pytest
import torch
from huggingface_hub.errors import RepositoryNotFoundError

from mstar.cli.main import main
from mstar.distributed.parallel import building_for
from mstar.distributed.process_groups import places_of
from mstar.layers.loading.weights import Weights
from mstar.worker.estimate import estimate_rank
from mstar.worker.memory import allocate_state
from tests.config.test_layouts import deploy, group
from tests.support.checkpoints import write_tiny_decoder


@pytest.fixture
def check(monkeypatch, capsys, tmp_path):
    """Takes a config's name or its text, and gives the exit status, stdout and stderr."""
    monkeypatch.setattr("mstar.cli.main.configure_logging", lambda *_: None)

    def run(config, *flags):
        if "\n" in config:
            (tmp_path / "config.yaml").write_text(config)
            config = tmp_path / "config.yaml"
        monkeypatch.setattr(sys, "argv", ["mstar", "check", *map(str, (config, *flags))])
        return main(), *capsys.readouterr()

    return run


def hub_raises(monkeypatch, error):
    asked = []

    def download(repository, allow_patterns, **_):
        asked.extend(allow_patterns)
        raise error

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    return asked


def test_it_prints_the_placement_and_each_ranks_memory(check):
    status, out, _ = check(
        "model: llama\nweights: tiny\nrank_devices: {3: 0}\ntp_async_sched: true\n"
        "node_groups: [{node_names: [LLM], ranks: [0, 1, 2, 3], tp_size: 2}]\n"
        "resources: {kv_cache: {max_num_pages: 127, cpu_offload_pages: 255}}"
    )
    lines = [" ".join(line.split()) for line in out.splitlines()]
    assert status == 0
    assert "LLM (prefill, decode): ranks [0, 1] and [2, 3], replicas 2, tp_size 2" in lines
    assert "Rank 3 on GPU 0, bfloat16" in lines
    # A rank's page has 2 layers of keys and values, for 16 tokens and one head of 64.
    assert lines.count("kv_cache 1.0 MiB") == lines.count("kv_cache host pool 2.0 MiB of RAM") == 4
    assert out.count("(tp_async_sched)") == 1


def test_without_a_network_it_uses_the_built_in_sizes(check, monkeypatch):
    asked = hub_raises(monkeypatch, OSError("no route"))
    status, out, _ = check("llama_replicas")
    assert status == 0
    assert "built-in sizes of HuggingFaceTB/SmolLM2-135M-Instruct" in out
    # That checkpoint has 134,515,008 parameters.
    assert out.count(f"{134_515_008 * 2 / 2**20:.1f} MiB") == 2
    assert not any("safetensors" in pattern for pattern in asked)


def test_an_id_that_the_hub_does_not_know_is_a_fault(check, monkeypatch):
    response = httpx.Response(404, request=httpx.Request("GET", "http://localhost"))
    hub_raises(monkeypatch, RepositoryNotFoundError("not found", response=response))
    status, _, error = check("llama", "--weights", "nobody/nothing")
    assert (status, "'nobody/nothing'" in error) == (2, True)


@pytest.mark.parametrize(
    ("config", "weights", "message"),
    [
        ("llama_tp", "tiny", "did you mean 'llama_tp2'"),
        ("absent.yaml", "tiny", "cannot read absent.yaml"),
        ("llama", "./absent", "neither a folder nor a Hugging Face id"),
        ("llama_tp2", "random", "of node 'LLM' one of 1, 3, 9"),
        (
            "model: llama\ndtype: float32\nresources: {attn: {backend: flashinfer}}",
            "tiny",
            "do not take float32; set 'backend: auto'",
        ),
    ],
)
def test_an_invalid_config_exits_with_2(check, config, weights, message):
    status, out, error = check(config, "--weights", weights)
    assert (status, out) == (2, "")
    assert message in error


def test_a_width_that_does_not_divide_is_found_without_weights(check, tmp_path):
    write_tiny_decoder(tmp_path, "llama", intermediate_size=161)
    for path in tmp_path.glob("*.safetensors"):
        path.unlink()
    status, _, error = check("llama_tp2", "--weights", tmp_path)
    assert status == 2
    assert "161 outputs of gate_proj cannot be divided among 2 ranks; choose another tp" in error


@pytest.mark.parametrize("split", [{}, {"tp_size": 2}, {"sp_size": 2}])
def test_the_estimate_matches_what_a_rank_loads(tmp_path, split):
    groups = [group(node, 0, 1, **split) for node in ("LLM", "vit_encoder")]
    deployment = deploy(tmp_path, node_groups=groups)
    estimate = estimate_rank(deployment, 1, True, torch.bfloat16)
    weights = Weights(deployment.model.checkpoint, torch.device("cpu"), torch.bfloat16)
    for name, instance in deployment.placement.hosted[1].items():
        with weights.as_default(), building_for(places_of(instance, 1)):
            module = deployment.model.nodes[name].build(weights)
        held = list(module.parameters())
        storages = {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in held}
        assert estimate.weights[name] == pytest.approx(sum(storages.values()), abs=64)


def test_the_estimate_matches_the_caches_that_a_rank_allocates(tmp_path):
    sizes = {"kv_cache": {"max_num_pages": 9}, "cross_kv_cache": {"max_num_pages": 200}}
    deployment = deploy(tmp_path, "whisper", resources=sizes)
    caches = [deployment.model.resources[name] for name in sizes]
    groups = dict.fromkeys(sizes, places_of(deployment.placement.hosted[0]["decoder"], 0).whole)
    _, storages = allocate_state(deployment, 0, caches, torch.device("cpu"), torch.float32, groups)
    allocated = {name: storage.tensor.nbytes for name, storage in storages.items()}
    assert estimate_rank(deployment, 0, False, torch.float32).states == allocated
