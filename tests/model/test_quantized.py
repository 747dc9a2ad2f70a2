"""Quantized checkpoints through the engine. tests/layers/test_quantized.py has every scheme."""

import asyncio

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.checkpoints.folders import edit
from tests.model.test_llama import PROMPTS
from tests.model.test_qwen3_moe import SIZES, errors_of, two_ranks
from tests.support.bfloat16 import assert_as_close, in_bfloat16
from tests.support.checkpoints import write_tiny_decoder
from tests.support.engines import engine_for, reply_to
from tests.support.quantized import quantize_folder


async def errors_through_the_engine(family, folder, *references, **config):
    async with engine_for(family, folder, max_batch_tokens=320, **config) as engine:
        asked = (reply_to(engine, raw=ids, max_output_tokens=8, logprobs=0) for ids in PROMPTS)
        replies = await asyncio.gather(*asked)
        replies.append(await reply_to(engine, raw=PROMPTS[0], max_output_tokens=8, logprobs=0))
    pairs = list(zip([*PROMPTS, PROMPTS[0]], replies, strict=True))
    return pairs, *(torch.cat([errors_of(model, *pair) for pair in pairs]) for model in references)


def tiny_moe(tmp_path, scheme):
    sizes = SIZES | {"moe_intermediate_size": 64, "mlp_only_layers": [0]}
    original = write_tiny_decoder(tmp_path / "original", "qwen3_moe", attention_bias=True, **sizes)
    quantized, plain = quantize_folder(tmp_path / "original", tmp_path, scheme, "_proj|lm_head")
    return quantized, AutoModelForCausalLM.from_pretrained(plain).requires_grad_(False), original


@pytest.mark.parametrize(
    ("scheme", "layout"),
    [("awq", {}), pytest.param("gptq act-order", two_ranks(tp_size=2), marks=pytest.mark.slow)],
)
async def test_it_gives_the_logits_of_the_values_that_are_stored(tmp_path, scheme, layout):
    quantized, *references = tiny_moe(tmp_path, scheme)
    _, errors, from_original = await errors_through_the_engine(
        "qwen3_moe", quantized, *references, **layout
    )
    assert errors.max() < 1e-3 < 0.01 < from_original.median()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("scheme", "dtype"),
    [
        *((name, "auto") for name in ("awq", "fp8 block", "gptq act-order", "fp8 tensor")),
        ("gptq v2", "float16"),
        ("compressed int4 ordered", "float32"),
    ],
)
async def test_on_a_gpu_it_errs_no_more_than_transformers(tmp_path, scheme, dtype):
    quantized, reference, _ = tiny_moe(tmp_path, scheme)
    edit(quantized, dtype="float16")
    small = {"resources": {"kv_cache": {"max_num_pages": 128}}, "max_concurrent_requests": 8}
    pairs, errors = await errors_through_the_engine(
        "qwen3_moe", quantized, reference, device="cuda", dtype=dtype, **small
    )
    rounded, bounds = in_bfloat16(reference), []
    for ids, reply in pairs:
        whole, chosen = torch.tensor([ids + reply.token_ids]), torch.tensor(reply.token_ids)
        exact, rough = (
            model(whole)
            .logits[0, len(ids) - 1 : -1]
            .float()
            .log_softmax(1)
            .gather(1, chosen[:, None])
            for model in (reference, rounded)
        )
        bounds.append((exact - rough).abs())
    assert_as_close(errors, torch.cat(bounds))
    assert dtype != "float32" or errors.max() < 1e-3


@pytest.mark.slow
async def test_a_decoder_that_runs_through_transformers_modules(tmp_path):
    original = write_tiny_decoder(tmp_path / "original", "phi3", pad_token_id=0)
    quantized, plain = quantize_folder(tmp_path / "original", tmp_path, "gptq", "_proj|lm_head")
    reference = AutoModelForCausalLM.from_pretrained(plain).requires_grad_(False)
    _, errors, from_original = await errors_through_the_engine(
        "transformers", quantized, reference, original
    )
    assert errors.max() < 1e-3 < 0.01 < from_original.median()
