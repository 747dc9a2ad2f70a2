"""Every layout gives the picture and the text that the reference does."""

import asyncio

import numpy as np
import pytest
import yaml

from mstar.deployment import Deployment
from mstar.engine import parse_config
from mstar.graph import Checkpoint
from mstar.model.bagel.model import Bagel
from tests.model.bagel.cases import CASES, ask, assert_same, shipped
from tests.support.engines import DEVICES, wait_until_idle

SOME = ["question", "drawing", "planned", "edit", "edit by channel", "edit with a hidden plan"]


async def assert_serves(engine, expected, names=SOME):
    outcomes = await asyncio.gather(*(ask(engine, CASES[name]) for name in names))
    for name, outcome in zip(names, outcomes, strict=True):
        assert_same(outcome, expected[name], name)
    return (await wait_until_idle(engine)).workers


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["cfg_parallel", "pd_disaggregated", "disaggregated"])
async def test_a_shipped_layout_matches_the_reference(folder, expected, name, device):
    async with shipped(f"bagel_{name}", folder, device) as engine:
        workers = await assert_serves(engine, expected)
    assert all(worker.steps for worker in workers.values())


@pytest.mark.slow
async def test_a_split_model_in_a_small_pool_recomputes_its_pictures(folder, expected):
    """The pool holds one edit at a time. The LLM stands in for the guidance nodes left out."""
    nodes = ["LLM", "vit_encoder", "LLM_cfg_text"]
    config = {
        "node_groups": [{"node_names": nodes, "ranks": [0, 1], "tp_size": 2}],
        "rank_devices": {1: 0},
        "resources": {"kv_cache": {"max_num_pages": 24, "prefix_cache_tp": True}},
    }
    async with shipped("bagel_single_gpu", folder, **config) as engine:
        workers = await assert_serves(engine, expected, [*SOME, "comparison", "edit"])
    assert workers[0].counters["recomputes"]


@pytest.mark.gpu
async def test_bfloat16_on_flashinfer_and_graphs_stays_near(folder, expected):
    async with shipped("bagel_single_gpu", folder, "cuda", dtype="bfloat16") as engine:
        for name in ("drawing", "edit"):
            pixels = (await ask(engine, CASES[name])).pixels
            assert np.abs(pixels.astype(int) - expected[name].pixels).mean() < 3, name
        outcome = await ask(engine, CASES["question"])
        assert outcome.logprobs[0] == pytest.approx(expected["question"].logprobs[0], abs=0.1)
        assert (await wait_until_idle(engine)).workers[0].captured_steps


@pytest.mark.parametrize(
    ("config", "ranks"),
    [
        (
            """
            max_seq_len: 32768
            resources: {kv_cache: {max_num_pages: 1024}, vit_attn: {max_segments_per_request: 2}}
            node_groups:
              - {node_names: [vit_encoder], ranks: [0]}
              - {node_names: [vae_encoder, vae_decoder], ranks: [0]}
              - {node_names: [LLM], ranks: [0]}
            """,
            [{"vit_encoder", "vae_encoder", "LLM", "vae_decoder"}],
        ),
        (
            """
            node_groups:
              - {node_names: [LLM], ranks: [0],
                 graph_walks: [prefill_text, prefill_vit, prefill_vae]}
              - {node_names: [LLM], ranks: [1], graph_walks: [decode]}
              - {node_names: [LLM], ranks: [2], graph_walks: [image_gen]}
            """,
            [{"vit_encoder", "vae_encoder", "LLM"}, {"LLM"}, {"LLM", "vae_decoder"}],
        ),
    ],
    ids=["one GPU", "only the LLM named"],
)
def test_the_specified_configs_load(tmp_path, config, ranks):
    Bagel.write_configs(checkpoint := Checkpoint(tmp_path), tiny=True)
    deployment = Deployment(parse_config({"model": "bagel"} | yaml.safe_load(config)), checkpoint)
    assert [set(deployment.placement.hosted[rank]) for rank in range(len(ranks))] == ranks
