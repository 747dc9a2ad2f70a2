"""Qwen3-VL and Qwen3.5-MoE against transformers, through the engine."""

import asyncio
import functools

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText

from mstar.config.schema import parse_config
from mstar.deployment import Deployment
from mstar.engine.download import resolve_weights
from mstar.errors import BadRequest
from mstar.layers.quantization import base
from mstar.model.qwen3_5 import delta
from mstar.registry import find_family
from mstar.worker.estimate import estimate_rank
from tests.cli.test_hub import launch_of
from tests.conftest import ROOT
from tests.support.adapters import write_adapter
from tests.support.engines import engine_for, wait_until_idle
from tests.support.graphs import _as_one_kernel, stand_in_for_cuda_graphs
from tests.support.quantized import quantize_folder
from tests.support.qwen_views import CASES, LIMITS, Oracle, ask, check_alone_and_batched, tiny_model
from tests.support.samples import circle
from tests.test_layouts import engine_with, group

# With experts half as wide as the model, gate_up_proj is square.
CHANGES = {
    "qwen3_vl": {},
    "qwen3_vl_moe": {"moe_intermediate_size": 48, "mlp_only_layers": [1]},
    "qwen3_5_moe": {"shared_expert_intermediate_size": 128},
}
PAGES = {"kv_cache": {"max_num_pages": 128}}
EP = {"parallel": "ep", "debug_check_routing": True, "log_expert_load_every": 9}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Gives a family's folder, in the published layout, and its oracle."""

    @functools.cache
    def save(family, **changes):
        folder = tmp_path_factory.mktemp(family)
        model = tiny_model(folder, family, **CHANGES[family], **changes)
        model.save_pretrained(folder, save_original_format=False)
        tensors = load_file(path := folder / "model.safetensors")
        stacked = [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]
        assert bool(stacked) == family.endswith("moe")
        if family == "qwen3_vl_moe":
            save_file(tensors | {name: tensors[name].mT.contiguous() for name in stacked}, path)
        return folder, Oracle(folder, model)

    return save


@pytest.mark.parametrize("family", CHANGES)
async def test_it_matches_transformers_and_shares_only_equal_pictures(saved, family):
    folder, oracle = saved(family)
    assert launch_of(folder).config.model == family
    async with engine_for(family, folder, resources=PAGES, **LIMITS) as engine:
        await check_alone_and_batched(engine, oracle)
        hits = []
        for colour, ending in (("red", "x"), ("grey", "x"), ("red", "x" * 30)):
            parts = [circle(colour, (200, 130)), "w" * 70 + ending]
            oracle.check(await ask(engine, parts), *oracle.inputs(parts))
            hits.append((await wait_until_idle(engine)).workers[0].counters["prefix_hit_tokens"])
    assert hits == [0, 0, 96]


@pytest.mark.parametrize("family", ["qwen3_vl_moe", "qwen3_5_moe"])
async def test_captured_steps_match_transformers(saved, family, monkeypatch):
    stand_in_for_cuda_graphs(monkeypatch.setattr)
    monkeypatch.setattr(delta, "mix_on_host", _as_one_kernel(delta.mix_on_host))
    monkeypatch.setattr(base, "run_experts", _as_one_kernel(base.run_experts))
    folder, oracle = saved(family)
    limits = {"max_batch_tokens": 32, "max_concurrent_requests": 2, "compile_level": 0}
    async with engine_for(family, folder, resources=PAGES, **limits) as engine:
        worker = await check_alone_and_batched(engine, oracle, cases=[CASES[0], CASES[-1]])
    assert worker.captured_steps >= 36


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "ranks"), [*((name, 1) for name in CHANGES), ("qwen3_5_moe", 2)]
)
async def test_on_a_gpu_it_errs_no_more_than_transformers(saved, family, ranks):
    # With every expert chosen, no near-tie in a router can swamp the rounding errors.
    folder, oracle = saved(family, num_experts_per_tok=8)
    experts = {"ep_config": EP} if ranks > 1 else {}
    groups = [group("LLM", *range(ranks), tp_size=ranks, **experts), ENCODER]
    # FlashInfer would take minutes to build for these head sizes.
    resources = PAGES | {"attn": {"backend": "triton"}, "vit_attn": {"backend": "dense"}}
    settings = {"device": "cuda", "dtype": "bfloat16", "resources": resources, "compile_level": 0}
    async with engine_with(family, folder, groups, **settings, **LIMITS) as engine:
        worker = await check_alone_and_batched(engine, oracle, exact=False)
    assert worker.captured_steps or ranks > 1


PREFILL, DECODE, ENCODER = {"walks": ["prefill"]}, {"walks": ["decode"]}, group("vit_encoder", 0)
LAYOUTS = {
    "vl sp 2": ("qwen3_vl", [group("LLM", 0, 1, sp_size=2)]),
    "vl ep 2": ("qwen3_vl_moe", [group("LLM", 0, 1, tp_size=2, ep_config=EP)]),
    # The recurrent state is joined from two ranks in the first, and divided in the second.
    "3.5 tp 2 feeding tp 1": (
        "qwen3_5_moe",
        [group("LLM", 0, 1, tp_size=2, **PREFILL), group("LLM", 2, **DECODE)],
    ),
    "3.5 tp 1 feeding ep 2": (
        "qwen3_5_moe",
        [
            group("LLM", 0, ep_config=EP, **PREFILL),
            group("LLM", 1, 2, tp_size=2, ep_config=EP, **DECODE),
        ],
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
async def test_parallel_layouts_match_transformers(saved, layout):
    family, groups = LAYOUTS[layout]
    (folder, oracle), cases = saved(family), [CASES[1], CASES[-1]]
    async with engine_with(family, folder, [*groups, ENCODER], resources=PAGES, **LIMITS) as engine:
        replies = await asyncio.gather(*(ask(engine, parts) for parts in cases))
        # This one starts from a cached prefix.
        replies.append(await ask(engine, cases[0]))
    for parts, reply in zip(cases + cases[:1], replies, strict=True):
        oracle.check(reply, *oracle.inputs(parts))


@pytest.mark.slow
async def test_two_ranks_divide_the_scales_and_adapters_of_linear_attention(tmp_path):
    """Each takes three runs of rows from in_proj_qkv, which begin inside blocks of scales."""
    tiny_model(folder := tmp_path / "model", "qwen3_5_moe").save_pretrained(folder)
    quantized, plain = quantize_folder(
        folder, tmp_path, "fp8 block", "language_model.*_proj(_qkv|_z)?$"
    )
    targets = ["in_proj_qkv", "q_proj", "out_proj"]
    model = AutoModelForImageTextToText.from_pretrained(plain)
    oracle = Oracle(plain, write_adapter(model, tmp_path / "a", target_modules=targets))
    groups, adapters = [group("LLM", 0, 1, tp_size=2), ENCODER], {"a": str(tmp_path / "a")}
    async with engine_with("qwen3_5_moe", quantized, groups, lora_modules=adapters) as engine:
        oracle.check(await ask(engine, CASES[1], adapter="a"), *oracle.inputs(CASES[1]))


@pytest.mark.parametrize(
    ("family", "body"), [("qwen3_5", "model.language_model."), ("qwen3_5_moe", "model.")]
)
async def test_a_text_only_checkpoint_is_served_without_an_encoder(tmp_path, family, body):
    model = tiny_model(tmp_path, family, text_only=True)
    model.save_pretrained(tmp_path)
    tensors = load_file(path := tmp_path / "model.safetensors")
    prefix = next(n for n in tensors if "embed_tokens" in n).removesuffix("embed_tokens.weight")
    save_file({name.replace(prefix, body): tensor for name, tensor in tensors.items()}, path)
    oracle = Oracle(tmp_path, model)
    for unused in tmp_path.glob("*preprocessor_config.json"):
        unused.unlink()
    config = launch_of(tmp_path).config
    assert (config.model, config.node_groups) == (family, [])
    async with engine_for(family, tmp_path, resources=PAGES, **LIMITS) as engine:
        await check_alone_and_batched(engine, oracle, cases=CASES[:2])
        with pytest.raises(BadRequest, match="takes no image, only text"):
            await ask(engine, CASES[2])


def test_a_familys_config_takes_its_moe_checkpoints(saved):
    config = launch_of(saved("qwen3_vl_moe")[0], "--config", ROOT / "configs/qwen3_vl_tp2.yaml")
    assert config.config.node_groups[0].tp_size == 2


@pytest.mark.parametrize(
    ("family", "billions"), [("qwen3_vl", 2.13), ("qwen3_vl_moe", 31.07), ("qwen3_5_moe", 35.11)]
)
def test_random_weights_have_the_published_size(tmp_path, family, billions):
    checkpoint = resolve_weights(find_family(family), "random", tmp_path / "model", None)
    deployment = Deployment(parse_config({"model": family}), checkpoint)
    weights = estimate_rank(deployment, 0, True, torch.bfloat16).weights
    assert round(sum(weights.values()) / 2e9, 2) == billions
