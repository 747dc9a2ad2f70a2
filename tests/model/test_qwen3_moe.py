import asyncio
import json
import logging
import re

import pytest
import torch

from mstar.config.schema import load_config, parse_config
from mstar.deployment import Deployment
from mstar.engine.download import resolve_weights
from mstar.errors import ConfigError, StartupError
from mstar.graph import Checkpoint
from mstar.layers import Weights
from mstar.model.common.moe.config import SparseConfig
from mstar.model.common.moe.network import SparseDecoder
from mstar.model.qwen3_moe.model import Qwen3Moe
from mstar.processing.presets import read_preset
from mstar.registry import find_family
from tests.conftest import ROOT
from tests.model.test_llama import PROMPTS
from tests.support.bfloat16 import assert_as_close, in_bfloat16
from tests.support.checkpoints import greedy, write_tiny_decoder
from tests.support.engines import DEVICES, engine_for, reply_to, wait_until_idle

TOP_K, SPARSE_LAYERS = 3, 2
SIZES = {"num_experts": 8, "num_experts_per_tok": TOP_K, "moe_intermediate_size": 96}
EVERY_KEY = {
    "parallel": "ep",
    "ep_group": "tp",
    "debug_check_routing": True,
    "log_expert_load_every": 1,
    "mask_padding": True,
}


def two_ranks(**group):
    groups = [{"node_names": ["LLM"], "ranks": [0, 1]} | group]
    return {"node_groups": groups, "rank_devices": {1: 0}}


@pytest.fixture(scope="module")
def tiny_moe(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen3_moe")
    layers = {"num_hidden_layers": 3, "mlp_only_layers": [1]}
    reference = write_tiny_decoder(folder, "qwen3_moe", norm_topk_prob=True, **SIZES, **layers)
    names = Checkpoint(folder).read("model.safetensors.index.json", dict)["weight_map"]
    assert "model.layers.2.mlp.experts.7.up_proj.weight" in names
    return folder, reference


def errors_of(reference, ids, reply):
    """How far each token's log-probability is from what transformers gives that token."""
    logits = reference(torch.tensor([ids + reply.token_ids])).logits[0, len(ids) - 1 : -1]
    expected = logits.log_softmax(1).gather(1, torch.tensor(reply.token_ids)[:, None])[:, 0]
    return (torch.tensor([entry.chosen for entry in reply.logprobs]) - expected).abs()


async def check_against(reference, folder, **config):
    options = {"max_output_tokens": 12, "logprobs": 0}
    async with engine_for("qwen3_moe", folder, max_batch_tokens=24, **config) as engine:
        alone = [await reply_to(engine, raw=ids, **options) for ids in PROMPTS[:4]]
        batched = await asyncio.gather(*(reply_to(engine, raw=ids, **options) for ids in PROMPTS))
        assert (await wait_until_idle(engine)).workers[0].largest_batch["LLM"] >= 4
    for ids, reply in zip(PROMPTS[:4] + PROMPTS, alone + batched, strict=True):
        assert reply.token_ids == greedy(reference, ids, 12)
        assert errors_of(reference, ids, reply).max() < 1e-3


@pytest.mark.parametrize(
    "layout",
    [
        pytest.param({}, id="one-rank"),
        pytest.param(two_ranks(tp_size=2), id="tp2", marks=pytest.mark.slow),
        pytest.param(two_ranks(tp_size=2, ep_config=EVERY_KEY), id="ep2", marks=pytest.mark.slow),
    ],
)
async def test_tokens_and_logprobs_match_transformers(tiny_moe, layout):
    folder, reference = tiny_moe
    await check_against(reference, folder, **layout)


async def test_a_sparse_step_and_shares_that_are_not_renormalised(tmp_path):
    layers = {"num_hidden_layers": 4, "decoder_sparse_step": 2}
    await check_against(write_tiny_decoder(tmp_path, "qwen3_moe", **SIZES, **layers), tmp_path)


def logged_loads(capfd):
    """Per report of the first worker, each rank's load."""
    found = re.findall(r"worker (\d): Expert load .*per rank (\[.*\])", capfd.readouterr().err)
    assert {worker for worker, _ in found} == {"0"}
    return torch.tensor([json.loads(by_rank) for _, by_rank in found])


@pytest.mark.slow
@pytest.mark.parametrize(("size", "holders"), [("tp_size", 2), ("sp_size", 1)])
async def test_the_logged_load_is_what_transformers_routes(tiny_moe, capfd, caplog, size, holders):
    caplog.set_level(logging.INFO, "mstar")
    folder, reference = tiny_moe
    ids, layout = PROMPTS[4], two_ranks(ep_config=EVERY_KEY | {"log_expert_load_every": 3})
    layout["node_groups"][0][size] = 2
    async with engine_for("qwen3_moe", folder, **layout) as engine:
        reply = await reply_to(engine, raw=ids, max_output_tokens=6)
    assert reply.token_ids == greedy(reference, ids, 6)
    output = reference(torch.tensor([ids + reply.token_ids[:-1]]), output_router_logits=True)
    holder = torch.stack(output.router_logits).topk(TOP_K).indices // (8 // holders)
    periods = holder.split([len(ids) + 2, 3], dim=1)
    expected = [period.flatten().bincount(minlength=holders).tolist() for period in periods]
    assert logged_loads(capfd).tolist() == expected


async def test_tiny_weights_serve():
    async with engine_for("qwen3_moe", "tiny") as engine:
        reply = await reply_to(engine, "Hello", max_output_tokens=5, ignore_eos=True)
    assert len(reply.token_ids) == 5


def test_random_weights_have_the_published_size(tmp_path):
    checkpoint = resolve_weights(Qwen3Moe, "random", tmp_path / "random", None)
    with Weights(checkpoint, torch.device("meta"), torch.bfloat16).as_default():
        decoder = SparseDecoder(checkpoint.config(SparseConfig))
    assert round(sum(tensor.numel() for tensor in decoder.parameters()) / 1e9, 2) == 30.53


def test_the_count_of_experts_goes_by_either_name():
    sizes = read_preset(Qwen3Moe, "tiny")["config.json"] | {"num_experts": None}
    sizes["decoder_sparse_step"] = 1
    del sizes["architectures"], sizes["eos_token_id"]
    for name in ("num_experts", "num_local_experts"):
        assert SparseConfig(**sizes | {name: 4}).experts == 4
    for counts in ({}, {"num_experts": 4, "num_local_experts": 8}):
        with pytest.raises(StartupError, match="num_experts or num_local_experts"):
            SparseConfig(**sizes | counts)


def test_only_this_family_takes_an_ep_config(tiny_moe, tmp_path):
    shipped = Deployment(load_config(ROOT / "configs/qwen3_moe_ep2.yaml"), Checkpoint(tiny_moe[0]))
    assert shipped.placement.experts["LLM"].parallel == "ep"
    for family in ("llama", "qwen2", "qwen3"):
        config = parse_config({"model": family} | two_ranks(tp_size=2, ep_config={}))
        checkpoint = resolve_weights(find_family(family), "tiny", tmp_path / family, None)
        with pytest.raises(ConfigError, match="not EP-enabled"):
            Deployment(config, checkpoint)


def errors_in_bfloat16(reference, replies):
    """Those of transformers itself, for its best token at each position of the same texts."""
    rough, errors = in_bfloat16(reference), []
    for ids, reply in zip(PROMPTS, replies, strict=True):
        tokens = torch.tensor([ids + reply.token_ids])
        exact, found = (m(tokens).logits[0].float().log_softmax(1) for m in (reference, rough))
        errors.append((found - exact).gather(1, found.argmax(1, keepdim=True)).abs())
    return torch.cat(errors)


async def replies_in_bfloat16(tiny_moe, device, **layout):
    """In bfloat16 a near-tie may pick another expert, so a few tokens may be far off."""
    folder, reference = tiny_moe
    backend = "flashinfer" if device == "cuda" else "auto"
    config = {
        "device": device,
        "dtype": "bfloat16",
        "max_concurrent_requests": 8,
        "max_batch_tokens": 56,
        "resources": {"attn": {"backend": backend}, "kv_cache": {"max_num_pages": 256}},
    }
    async with engine_for("qwen3_moe", folder, **config | layout) as engine:
        # Replies end one by one, so batches shrink through padded buckets.
        replies = await asyncio.gather(
            *(
                reply_to(engine, raw=ids, max_output_tokens=24 - n, logprobs=0, ignore_eos=True)
                for n, ids in enumerate(PROMPTS)
            )
        )
        assert (await wait_until_idle(engine)).workers[0].captured_steps >= 24 * (device == "cuda")
    errors = torch.cat([errors_of(reference, *pair) for pair in zip(PROMPTS, replies, strict=True)])
    assert_as_close(errors, errors_in_bfloat16(reference, replies))
    assert errors.median() < 0.06
    assert errors.quantile(0.8) < 0.2
    return replies


@pytest.mark.parametrize("device", DEVICES)
async def test_in_bfloat16_it_errs_no_more_than_transformers(tiny_moe, device):
    replies = await replies_in_bfloat16(tiny_moe, device)
    assert [len(reply.token_ids) for reply in replies] == list(range(24, 16, -1))


@pytest.mark.gpu
async def test_two_expert_ranks_on_one_gpu_match_one_rank(tiny_moe, capfd, caplog):
    caplog.set_level(logging.INFO, "mstar")
    whole = await replies_in_bfloat16(tiny_moe, "cuda")
    split = await replies_in_bfloat16(tiny_moe, "cuda", **two_ranks(tp_size=2, ep_config=EVERY_KEY))
    gaps = []
    for one, other in zip(whole, split, strict=True):
        # After a near-tie in the argmax the two continue different texts.
        for step, (ours, theirs) in enumerate(zip(one.token_ids, other.token_ids, strict=True)):
            if ours != theirs:
                break
            gaps.append(abs(one.logprobs[step].chosen - other.logprobs[step].chosen))
    assert len(gaps) >= 3 * len(PROMPTS)
    assert torch.tensor(gaps).median() < 0.06
    # Every real token is counted once, and no padding is.
    tokens = sum(map(len, PROMPTS)) + sum(len(reply.token_ids) - 1 for reply in split)
    assert logged_loads(capfd).sum() == tokens * TOP_K * SPARSE_LAYERS
