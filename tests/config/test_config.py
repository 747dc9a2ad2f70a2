import pytest

from mstar.config.schema import load_config
from mstar.deployment import Deployment
from mstar.engine.download import resolve_weights
from mstar.errors import ConfigError
from mstar.launch import shipped_configs
from mstar.registry import find_family

VLM = "model: smolvlm\n"


def deploy(path, scratch):
    config = load_config(path)
    return Deployment(config, resolve_weights(find_family(config.model), "tiny", scratch, None))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (VLM + "max_seq_lenn: 5", "unknown key 'max_seq_lenn'; did you mean 'max_seq_len'"),
        (VLM + "node_groups: [{node_name: [LLM]}]", r"node_groups\[0\]: .*mean 'node_names'"),
        (VLM + "resources: {kv_cach: {}}", "did you mean 'kv_cache'"),
        (VLM + "resources: {kv_cache: {page_sise: 4}}", r"resources.kv_cache: .*'page_size'"),
        (VLM + "resources: {attn: {page_size: 4}}", "resources.attn: unknown key 'page_size'"),
        (VLM + "resources: {attn: {backend: flash}}", "resources.attn.backend: .*'flash'"),
        (VLM + "model_kwargs: {horizon: 1}", "model_kwargs: unknown key 'horizon'"),
        (VLM + "kv_cache: {page_size: 4}", "under 'resources'"),
        (VLM + "max_seq_len: 0", "max_seq_len: Expected `int` >= 1"),
        (VLM + "max_seq_len: 1\nmax_seq_len: 2", "line 3: 'max_seq_len' is set twice"),
        (VLM + "node_groups: [{node_names: [llm], ranks: [0]}]", "unknown node 'llm'.*'LLM'"),
        (VLM + "node_groups: [{node_names: [LLM], ranks: [0]}]", "no group runs .*'vit_encoder'"),
        (VLM + "node_groups: [{node_names: [LLM, LLM], ranks: [0]}]", "already placed"),
        (
            VLM + "node_groups: [{node_names: [LLM], ranks: [0]}, {node_names: [LLM], ranks: [1]}]",
            "for replicas",
        ),
        (VLM + "node_groups: [{node_names: [LLM], ranks: [0], graph_walks: [decod]}]", "'decode'"),
        (VLM + "rank_devices: {3: 0}", "no node group uses rank 3"),
        (VLM + "node_groups: [", "line 2"),
        ("model: smolvml", "did you mean 'smolvlm'"),
        ("max_seq_len: 5", "missing required field `model`"),
        ("", "a config is a mapping"),
    ],
)
def test_an_invalid_config_says_what_to_change(tmp_path, text, message):
    (tmp_path / "config.yaml").write_text(text)
    with pytest.raises(ConfigError, match=message):
        deploy(tmp_path / "config.yaml", tmp_path / "model")


@pytest.mark.parametrize("name", sorted(shipped_configs()))
def test_shipped_configs_place_every_node(tmp_path, name):
    deployment = deploy(shipped_configs()[name], tmp_path / "model")
    left_out = deployment.model.nodes.keys() - deployment.placement.nodes
    assert all(deployment.model.nodes[name].optional for name in left_out)


def test_max_seq_len_lowers_a_cache_but_not_a_context(tmp_path):
    (tmp_path / "config.yaml").write_text("model: whisper\nmax_seq_len: 100")
    deployment = deploy(tmp_path / "config.yaml", tmp_path / "model")
    caches = (deployment.model.resources[name] for name in ("kv_cache", "cross_kv_cache"))
    assert [deployment.max_length(cache) for cache in caches] == [100, 1500]
