"""Configs that are wrong about placement, parallelism or memory."""

import pytest

from mstar.config.placement import NodeTraits, Placement
from mstar.config.schema import parse_config
from mstar.deployment import Deployment
from mstar.engine.download import resolve_weights
from mstar.errors import ConfigError
from mstar.registry import find_family

TRAITS = {
    "Thinker": NodeTraits(["prefill", "decode"], ["thinker_kv"], ("tp", "sp", "ep")),
    "Talker": NodeTraits(["talk"], ["talker_kv"], ("tp",), optional=True),
    "Critic": NodeTraits(["judge"], ["thinker_kv"], ("tp",), optional=True),
    "Codec": NodeTraits(["chunk"], optional=True),
}
EP = {"parallel": "ep"}


def group(node, *ranks, walk=None, **keys):
    return {"node_names": [node], "ranks": [*ranks], "graph_walks": walk and [walk]} | keys


def place(*groups):
    return Placement(parse_config({"model": "any", "node_groups": [*groups]}), TRAITS)


def deploy(scratch, model="smolvlm", **keys):
    checkpoint = resolve_weights(find_family(model), "tiny", scratch / "model", None)
    return Deployment(parse_config({"model": model} | keys), checkpoint)


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ([group("Codec", 0, 1, tp_size=2)], "'Codec' is not TP-enabled; remove tp_size"),
        ([group("Talker", 0, 1, sp_size=2)], "'Talker' is not SP-enabled; remove sp_size"),
        ([group("Talker", 0, ep_config=EP)], "'Talker' is not EP-enabled; remove ep_config"),
        ([group("Thinker", 0, 1, 2, tp_size=2)], "list a multiple of 2 ranks"),
        ([group("Thinker", 0, 1, tp_size=2, sp_size=2)], "list a multiple of 4 ranks"),
        ([group("Thinker", 0, 0, tp_size=2)], "listed twice; rank_devices"),
        ([group("Thinker", 0, tp_size=0)], "tp_size: Expected `int` >= 1"),
        ([group("Thinker", -1)], r"ranks\[0\]: Expected `int` >= 0"),
        ([group("Thinker", 0, walk="decode")], "no group runs walk 'prefill'.*add it"),
        (
            [group("Thinker", 0, 1, tp_size=2), group("Talker", 1, 2, tp_size=2)],
            "rank 1 .* different tensor-parallel groups; give them the same ranks",
        ),
        (
            [group("Thinker", 0, 1, sp_size=2), group("Talker", 0, 1, tp_size=2)],
            "different tensor-parallel groups; give them the same ranks, tp_size and sp_size",
        ),
        (
            [group("Thinker", 0, 1, walk="prefill", tp_size=2), group("Thinker", 0, walk="decode")],
            "both split and whole; use separate ranks",
        ),
        ([group("Thinker", 0, 1, tp_size=2), group("Critic", 0)], "both split and whole"),
        ([group("Thinker", 0, ep_config={"paralel": "ep"})], "did you mean 'parallel'"),
        ([group("Thinker", 0, ep_config={"parallel": "dp"})], "the choices are: ep, tp"),
        ([group("Thinker", 0, ep_config={"ep_group": "world"})], "the choices are: tp"),
        ([group("Thinker", 0, ep_config={"debug_check_routing": True})], "need 'parallel: ep'"),
        ([group("Thinker", 0, ep_config={"log_expert_load_every": 5})], "need 'parallel: ep'"),
        (
            [group("Thinker", 0, walk="prefill", ep_config=EP), group("Thinker", 1, walk="decode")],
            "two different ep_config blocks; make them equal",
        ),
    ],
)
def test_an_invalid_placement_says_what_to_change(groups, message):
    with pytest.raises(ConfigError, match=message):
        place(*groups)


def test_lockstep_nodes_may_share_their_ranks_and_a_pool():
    placement = place(*(group(node, 0, 1, tp_size=2) for node in ("Thinker", "Talker", "Critic")))
    assert set(placement.hosted[1].values()) == {placement.tp_group_of(0)}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"gpu_memory_fraction": 0}, "gpu_memory_fraction: Expected `float` > 0"),
        ({"gpu_memory_fraction": 45}, "gpu_memory_fraction: Expected `float` <= 1"),
        ({"dist_timeout_s": 0}, "dist_timeout_s: Expected `float` > 0"),
        ({"mps": "always"}, "mps: Expected `bool`"),
        ({"max_concurrent_requests": 0}, "max_concurrent_requests: Expected `int` >= 1"),
        ({"tp_allreduce": "ring"}, "choices are: flashinfer, nccl, symm_multimem, symm_oneshot"),
        ({"tp_allreduce_max_kb": 0}, "tp_allreduce_max_kb: Expected `int` >= 1"),
        ({"tp_async_sched": ["llm"]}, "tp_async_sched: unknown node 'llm'; did you mean 'LLM'"),
        ({"tp_async_sched": "LLM"}, r"tp_async_sched: Expected `bool \| array"),
        ({"speculation_mixes_walks": {"llm": True}}, "did you mean 'LLM'"),
        ({"speculation_mixes_walks": {"vit_encoder": True}}, "no walks that share a step; remove"),
        ({"speculation_mixes_walks": {"LLM": {"decod": True}}}, "did you mean 'decode'"),
        ({"knobs": {"preplan": True}}, "knobs: unknown key 'preplan'; did you mean 'pre_plan'"),
        ({"knobs": {"kv_plan_cache": "big"}}, r"knobs.kv_plan_cache: Expected `bool \| int"),
        ({"knobs": {"gc_gen0_threshold": -1}}, "gc_gen0_threshold: Expected `int` >= 0"),
        ({"knobs": {"step_thread_core": "any"}}, "the choices are: auto, off"),
        ({"knobs": {"step_thread_core": True}}, "off, auto or a CPU number"),
        ({"resources": {"kv_cache": {"max_num_pages": 0}}}, "max_num_pages: Expected `int` >= 1"),
        ({"resources": {"kv_cache": {"cpu_offload_pages": -1}}}, "pages: Expected `int` >= 0"),
        ({"resources": {"kv_cache": {"decode_tensor_cores": True}}}, "kv_cache: unknown key"),
        ({"resources": {"attn": {"flashinfer_backend": "fa4"}}}, "the choices are: fa2, fa3"),
        ({"resources": {"vit_attn": {"decode_tensor_cores": True}}}, "over a cache; remove it"),
        ({"resources": {"attn": {"max_segments_per_request": 2}}}, "with no cache; remove it"),
        ({"resources": {"attn": {"max_tokens_per_request": 2}}}, "with no cache; remove it"),
        (
            {"node_groups": [group("LLM", 0, 1, 2, tp_size=3), group("vit_encoder", 0)]},
            "among 3 ranks; make tp_size times sp_size of node 'LLM' one of 1, 2, 4",
        ),
    ],
)
def test_an_invalid_setting_says_what_to_change(tmp_path, keys, message):
    with pytest.raises(ConfigError, match=message):
        deploy(tmp_path, **keys)


@pytest.mark.parametrize(
    "groups",
    [
        [group("LLM", 0, 1, 2, 3, tp_size=2)],
        [group("LLM", 0, 1, walk="prefill", tp_size=2), group("LLM", 2, walk="decode")],
    ],
)
def test_a_parallel_prefix_cache_combines_with_offload_replicas_and_split_walks(tmp_path, groups):
    cache = {"prefix_cache_tp": True, "cpu_offload_pages": 8}
    deployment = deploy(tmp_path, "llama", node_groups=groups, resources={"kv_cache": cache})
    assert deployment.caches["kv_cache"].prefix_cache_tp
