"""`quantization: fp8` through the engine. tests/layers/test_fp8.py has the kernels."""

import asyncio
import contextlib
import random
from dataclasses import replace
from pydoc_data.topics import topics

import pytest
import torch
from transformers import AutoModelForCausalLM

from benchmarks import fp8_error
from mstar.deployment import Deployment
from mstar.engine import load_config, parse_config
from mstar.engine.download import resolve_weights
from mstar.errors import ConfigError
from mstar.layers.quantization import fp8
from mstar.registry import families, find_family
from mstar.worker.estimate import estimate_rank
from tests.conftest import ROOT
from tests.model.test_llama import PROMPTS
from tests.model.test_qwen3_moe import SIZES, errors_of
from tests.support.bfloat16 import PRECISIONS, assert_as_close, in_bfloat16
from tests.support.checkpoints import SMOLLM, VOCAB, real_reference, write_tiny_decoder
from tests.support.engines import engine_for, reply_to
from tests.support.http import client_of
from tests.support.perplexity import perplexity_of, prompt_logprobs


def group(*nodes, ranks=(0,), **rest):
    return {"node_names": list(nodes), "ranks": list(ranks), "quantization": "fp8"} | rest


def deploy(config, tmp_path, weights="tiny"):
    checkpoint = resolve_weights(find_family(config.model), weights, tmp_path / "model", None)
    return Deployment(config, checkpoint)


@pytest.mark.parametrize(
    ("device", "dtype", "ranks"),
    [
        ("cpu", "float32", [0]),
        ("cpu", "float32", [0, 1]),
        ("cpu", "bfloat16", [0]),
        pytest.param("cuda", "bfloat16", [0], marks=pytest.mark.gpu),
    ],
)
async def test_it_matches_transformers_with_the_same_rounding(tmp_path, device, dtype, ranks):
    sizes = SIZES | {"moe_intermediate_size": 64, "intermediate_size": 192, "mlp_only_layers": [0]}
    reference = write_tiny_decoder(tmp_path, "qwen3_moe", attention_bias=True, **sizes)
    # A weight that the engine first rounds to its dtype may then round the other way to FP8.
    for weight in reference.parameters():
        weight.copy_(weight.to(getattr(torch, dtype)))
    layout = {
        "dtype": dtype,
        "node_groups": [group("LLM", ranks=ranks, tp_size=len(ranks))],
        "rank_devices": dict.fromkeys(ranks, 0),
        "resources": {"kv_cache": {"max_num_pages": 64}},
        "compile_level": 0,
        "max_batch_tokens": 320,
    }
    async with engine_for("qwen3_moe", tmp_path, device=device, **layout) as engine:
        asked = (reply_to(engine, raw=ids, max_output_tokens=8, logprobs=0) for ids in PROMPTS)
        replies = await asyncio.gather(*asked)

    def errors():
        return torch.cat(
            [errors_of(reference, *pair) for pair in zip(PROMPTS, replies, strict=True)]
        )

    unrounded = errors()
    fp8_error.round_like_the_engine(reference)
    for matrices in reference.model.layers[1].mlp.experts.parameters():
        matrices.data = fp8.fake_quantize(matrices)
    assert errors().median() < unrounded.median() / 2
    assert dtype == "bfloat16" or errors().max() < 1e-3


def logprobs_of(model, prompts, replies):
    """What the model gives the tokens that each reply of one token lists as its best."""
    found = []
    for ids, reply in zip(prompts, replies, strict=True):
        logits = model(torch.tensor([ids]), logits_to_keep=1).logits[0, 0].float()
        found.append(logits.log_softmax(0)[[token for token, _ in reply.logprobs[0].top]])
    return torch.stack(found)


@pytest.mark.parametrize(("device", "dtype"), PRECISIONS)
@pytest.mark.slow
async def test_a_long_step_rounds_the_inputs_of_its_mlps(tmp_path, device, dtype):
    reference = write_tiny_decoder(tmp_path, "llama", intermediate_size=192, mlp_bias=True)
    for weight in reference.parameters():
        weight.copy_(weight.to(getattr(torch, dtype)))
    prompts = [random.Random(n).choices(range(VOCAB - 1), k=n) for n in range(513, 577)]
    layout = {
        "dtype": dtype,
        "node_groups": [group("LLM")],
        "resources": {"kv_cache": {"max_num_pages": 64}},
        "compile_level": 0,
        "max_batch_tokens": 640,
    }
    async with engine_for("llama", tmp_path, device=device, **layout) as engine:
        replies = [
            await reply_to(engine, raw=ids, max_output_tokens=1, logprobs=20) for ids in prompts
        ]

    found = torch.tensor([reply.logprobs[0].top for reply in replies])[:, :, 1]
    fp8_error.round_like_the_engine(reference)
    unrounded = logprobs_of(reference, prompts, replies)
    fp8_error.round_mlp_inputs(reference)
    rounded = logprobs_of(reference, prompts, replies)
    assert (found - unrounded)[:, 0].abs().median() > 0.01
    assert (found - rounded)[:, 0].abs().median() < (0.1 if dtype == "bfloat16" else 1e-3)
    if dtype == "float32":
        return

    def share_of_the_shift(logprobs):
        """0 for noise around the unrounded values, and 1 for noise around the rounded ones."""
        shift = rounded - unrounded
        return ((logprobs - unrounded) * shift).sum() / shift.square().sum()

    # bfloat16 tips many inputs the other way, so only the direction shows that they were rounded.
    oracle = logprobs_of(in_bfloat16(reference), prompts, replies)
    assert_as_close((found - rounded).abs(), (oracle - rounded).abs())
    print("shares of the shift:", share_of_the_shift(found), share_of_the_shift(oracle))
    assert share_of_the_shift(found) > share_of_the_shift(oracle) / 2 > 0.1


# No matrix of the tiny Kokoro can be rounded on a GPU.
@pytest.mark.parametrize("name", [name for name in families() if name != "kokoro"])
@pytest.mark.slow
async def test_every_family_answers_with_all_that_can_be_rounded(tmp_path, name):
    # It needs PyAV, which the GPU test above does not.
    from tests.support.asking import DRAWING, OPTION_SETS, Ask, from_generate

    def can_quantize(node):
        groups = [group(node), *[group(n, quantization=None) for n in nodes if n != node]]
        config = parse_config({"model": name, "node_groups": groups})
        with contextlib.suppress(ConfigError):
            return estimate_rank(Deployment(config, checkpoint), 0, True, torch.bfloat16)

    checkpoint = resolve_weights(family := find_family(name), "tiny", tmp_path / "model", None)
    nodes = Deployment(parse_config({"model": name}), checkpoint).placement.hosted[0]
    groups = [group(node, quantization="fp8" if can_quantize(node) else None) for node in nodes]
    assert any(entry["quantization"] for entry in groups)
    ask = Ask.fitting(name, family, OPTION_SETS[1])
    async with engine_for(name, "tiny", node_groups=groups) as engine, client_of(engine) as http:
        for modality in {ask.modality, *{"audio", "image"} & set(family.output_modalities)}:
            given = Ask.fitting(name, family, DRAWING) if modality == "image" else ask
            assert (await from_generate(http, replace(given, modality=modality))).output


@pytest.mark.slow
async def test_the_perplexity_of_real_weights_rises_by_under_three_percent():
    windows = fp8_error.spread_windows(SMOLLM, "\n".join(topics.values()), 4)
    config = {"node_groups": [group("LLM")], "max_batch_tokens": fp8_error.WINDOW}
    async with engine_for("llama", SMOLLM, **config) as engine:
        after = perplexity_of(windows, [await prompt_logprobs(engine, ids) for ids in windows])
    before = fp8_error.perplexity(real_reference(AutoModelForCausalLM, SMOLLM), windows)
    rise = after / before
    print("the perplexity rises by a factor of", rise)
    # Without FP8 the two agree to five digits.
    assert 1.001 < rise < 1.03


def test_qwen3_omni_leaves_half_of_an_80_gb_card_free(tmp_path):
    deployment = deploy(load_config(ROOT / "configs/qwen3omni_fp8.yaml"), tmp_path, "random")
    estimates = [estimate_rank(deployment, rank, True, torch.bfloat16) for rank in (0, 1)]
    assert sum(sum(estimate.weights.values()) for estimate in estimates) < 42e9


def test_a_node_with_nothing_to_round_is_refused(tmp_path):
    config = parse_config({"model": "orpheus", "node_groups": [group("LLM", "snac_decoder")]})
    with pytest.raises(ConfigError, match="'snac_decoder' has no matrix"):
        estimate_rank(deploy(config, tmp_path), 0, True, torch.bfloat16)


def test_a_node_is_rounded_in_all_its_groups_or_in_none(tmp_path):
    groups = [
        group("LLM", graph_walks=["prefill"]),
        group("LLM", ranks=[1], graph_walks=["decode"], quantization=None),
    ]
    with pytest.raises(ConfigError, match="quantization in only some"):
        deploy(parse_config({"model": "llama", "node_groups": groups}), tmp_path)
