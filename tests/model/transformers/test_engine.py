"""transformers' modules with the engine's features: windows, graphs, layouts and weight formats."""

import argparse
import asyncio

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, LlamaTokenizer

from mstar import launch
from mstar.config.schema import parse_config
from mstar.deployment import Deployment
from mstar.errors import StartupError
from mstar.graph import Checkpoint
from mstar.worker.estimate import estimate_rank
from tests.model.transformers.test_architectures import MIXED
from tests.support.architectures import (
    VOCAB,
    assert_equal,
    check,
    generate,
    prompts,
    tiny_engine,
    write_tiny,
)
from tests.support.bfloat16 import assert_as_close, in_bfloat16
from tests.support.engines import reply_to, wait_until_idle
from tests.support.graphs import stand_in_for_cuda_graphs
from tests.support.quantized import quantize_folder

TWO_RANKS = {
    "node_groups": [{"node_names": ["LLM"], "ranks": [0, 1], "tp_size": 2}],
    "rank_devices": {0: 0, 1: 0},
}


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gemma")
    return folder, write_tiny(folder, "gemma3_text", num_key_value_heads=1, **MIXED)


async def counters(engine):
    return (await wait_until_idle(engine)).workers[0]


@pytest.mark.parametrize("host_pages", [0, 200])
async def test_windows_survive_preemption(gemma, host_pages):
    """The pool could not hold even one of these sequences if it kept all their pages."""
    (folder, model), texts = gemma, prompts(30, 22, 9, 41)
    cache = {"max_num_pages": 52, "cpu_offload_pages": host_pages}
    async with tiny_engine(folder, cache=cache) as engine:
        replies = await asyncio.gather(*(generate(engine, ids, 60) for ids in texts))
        stats = await counters(engine)
    assert stats.counters["offloads" if host_pages else "recomputes"]
    for ids, reply in zip(texts, replies, strict=True):
        assert_equal(model, ids, reply, 60)


async def test_windows_move_from_a_prefill_rank_to_a_decode_rank(gemma):
    async with tiny_engine(gemma[0], layout=["LLM:prefill", "LLM:decode"]) as engine:
        await check(engine, gemma[1])
        assert (await counters(engine)).counters["prefix_hit_tokens"]


async def test_steps_replay_as_graphs(gemma, monkeypatch):
    stand_in_for_cuda_graphs(monkeypatch.setattr)
    async with tiny_engine(gemma[0], max_concurrent_requests=4, compile_level=0) as engine:
        await check(engine, gemma[1])
        stats = await counters(engine)
    assert stats.captured_steps == stats.steps


@pytest.mark.slow
async def test_tensor_parallelism_follows_transformers_plan(gemma):
    async with tiny_engine(gemma[0], **TWO_RANKS) as engine:
        await check(engine, gemma[1])


def test_tensor_parallelism_is_refused_without_a_plan(tmp_path):
    write_tiny(tmp_path, "opt")
    config = parse_config({"model": "transformers"} | TWO_RANKS)
    with pytest.raises(StartupError, match=r"OPTForCausalLM cannot have tensor .* no plan"):
        estimate_rank(Deployment(config, Checkpoint(tmp_path)), 0, False, torch.float32)


@pytest.mark.parametrize(
    ("model_type", "scheme", "pattern"),
    [
        ("mixtral", "awq", r"(_proj|\.w\d)$"),
        ("phi3", "gptq act-order", r"_proj$"),
        ("gpt_neox", "compressed fp8 channel", r"dense|query_key_value|embed_out"),
    ],
)
async def test_quantized_checkpoints(tmp_path, model_type, scheme, pattern):
    write_tiny(tmp_path / "model", model_type, hidden_size=128, intermediate_size=128)
    quantized, plain = quantize_folder(tmp_path / "model", tmp_path, scheme, pattern)
    model = AutoModelForCausalLM.from_pretrained(plain).requires_grad_(False)
    async with tiny_engine(quantized) as engine:
        await check(engine, model)


async def test_weights_that_do_not_fit_are_refused(tmp_path):
    state = write_tiny(tmp_path, "starcoder2", tie_word_embeddings=False).state_dict()
    save_file(state | {"score.weight": torch.ones(2, 64)}, tmp_path / "model.safetensors")
    with pytest.raises(StartupError, match=r"unexpected weights: score\.weight"):
        await tiny_engine(tmp_path).start()


async def test_a_completion_keeps_the_space_that_sentencepiece_would_drop(tmp_path):
    write_tiny(tmp_path, "mistral")
    words = {"<unk>": 0, "a": 1, "▁": 2} | {f"▁w{n}": n for n in range(3, VOCAB)}
    LlamaTokenizer(words, [], bos_token=None, eos_token="<unk>").save_pretrained(tmp_path)
    async with tiny_engine(tmp_path) as engine:
        reply = await reply_to(engine, raw=[5, 6], max_output_tokens=3, temperature=0)
    assert reply.text == "".join(f" w{token}" for token in reply.token_ids) != ""


def test_a_folder_falls_back_to_transformers_and_a_config_forces_it(gemma, tiny_llama, tmp_path):
    def resolve(*words):
        launch.add_engine_flags(parser := argparse.ArgumentParser(), takes_model=True)
        return launch.resolve_config(parser.parse_args(map(str, words)))[0]

    (forcing := tmp_path / "config.yaml").write_text("model: transformers")
    assert resolve(gemma[0]).model == "transformers"
    assert (resolve(tiny_llama[0]).model, resolve(gemma[0]).trust_remote_code) == ("llama", False)
    forced = resolve(tiny_llama[0], "--config", forcing, "--trust-remote-code")
    assert (forced.model, forced.trust_remote_code) == ("transformers", True)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("gemma2", {"head_dim": 256, "attn_logit_softcapping": 2.0}),
        ("gemma3_text", MIXED | {"head_dim": 128}),
        ("phi3", {"hidden_size": 384}),
        ("gpt_neox", {"hidden_size": 320}),
        ("gpt2", {}),
        ("mixtral", {"intermediate_size": 128}),
    ],
)
async def test_captured_steps_on_a_gpu(tmp_path, model_type, settings):
    model, texts = write_tiny(tmp_path, model_type, **settings), prompts(37, 45, 1, 9, 90)
    config = {"device": "cuda", "max_concurrent_requests": 8, "compile_level": 0}
    async with tiny_engine(tmp_path, attention={"backend": "triton"}, **config) as engine:
        replies = await asyncio.gather(*(generate(engine, ids, 40) for ids in texts))
        stats = await counters(engine)
    assert stats.captured_steps == stats.steps

    def forced(model):
        for ids, (tokens, _) in zip(texts, replies, strict=True):
            logits = model(torch.tensor([ids + tokens[:-1]])).logits[0, len(ids) - 1 :]
            yield logits.float().log_softmax(1)[range(40), tokens]

    exact, theirs = (torch.cat([*forced(own)]) for own in (model, in_bfloat16(model)))
    ours = torch.cat([logprobs for _, logprobs in replies])
    assert_as_close((ours - exact).abs(), (theirs - exact).abs())
