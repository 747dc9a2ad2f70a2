"""Each kind of decoder gives transformers' tokens through the engine, or is refused."""

import asyncio
import logging

import pytest
import torch
import transformers

from mstar.config.schema import parse_config
from mstar.deployment import Deployment
from mstar.errors import BadRequest, StartupError
from mstar.graph import Checkpoint
from mstar.model.transformers.architecture import find_architecture
from mstar.protocol import Media
from tests.support.architectures import (
    WINDOW,
    assert_equal,
    check,
    generate,
    prompts,
    tiny_engine,
    tiny_settings,
    write_tiny,
)
from tests.support.checkpoints import greedy
from tests.support.engines import engine_for, reply_to
from tests.support.samples import circle, encoded

MIXED = {"num_hidden_layers": 3, "layer_types": ["sliding_attention"] * 2 + ["full_attention"]}
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 32}
NO_CHUNKS = {"no_rope_layers": [0, 0], "floor_scale": 64}
SHORT = 20
LONGROPE = {
    "original_max_position_embeddings": SHORT,
    "rope_parameters": {
        "rope_type": "longrope",
        "short_factor": [1 + n / 8 for n in range(8)],
        "long_factor": [2.0 + n for n in range(8)],
    },
}


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("mistral", {}),
        ("mixtral", {}),
        ("gemma2", {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 3.0}),
        ("gemma3_text", MIXED),
        ("phi3", {}),
        ("phi", {"hidden_size": 160}),
        ("gpt_neox", {}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
        ("falcon", {}),
        ("cohere2", MIXED),
        ("granitemoe", {"logits_scaling": 4.0, "attention_multiplier": 0.4}),
        ("olmo", {"clip_qkv": 1.0}),
        ("deepseek_v3", {"rope_parameters": YARN}),
        ("llama", {"rope_parameters": YARN, "hidden_act": "gelu"}),
    ],
)
async def test_alone_and_in_a_mixed_batch(tmp_path, model_type, settings):
    model = write_tiny(tmp_path, model_type, **settings)
    async with tiny_engine(tmp_path) as engine:
        await check(engine, model)


@pytest.mark.slow
async def test_the_real_gpt2():
    name = "openai-community/gpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(name).requires_grad_(False)
    async with engine_for("transformers", name) as engine:
        texts = ["The capital of France is", "Once upon a time, in a land far away, there", "1"]
        ids = [engine.model.tokenizer.encode(text) for text in texts]
        alone, *batched = [await generate(engine, ids[0], 6)] + await asyncio.gather(
            *(generate(engine, own, 6) for own in ids)
        )
    assert alone[0] == greedy(model, ids[0], 6)
    for own, reply in zip(ids, batched, strict=True):
        assert_equal(model, own, reply, 6)


async def test_longrope_follows_the_length_of_each_sequence(tmp_path):
    """transformers encodes all of a sequence anew once it is long, even in mid-reply."""
    model = write_tiny(tmp_path, "phi3", sliding_window=None, **LONGROPE)
    texts = prompts(SHORT - 4, SHORT + 21, 5, SHORT, SHORT + 1)
    async with tiny_engine(tmp_path) as engine:
        replies = await asyncio.gather(*(generate(engine, ids, 7) for ids in texts))
        # These find the pages of the others, short and long, in the prefix cache.
        texts += [texts[1][:SHORT], texts[0] + replies[0][0]]
        replies += [await generate(engine, ids, 7) for ids in texts[-2:]]
    for ids, (tokens, logprobs) in zip(texts, replies, strict=True):
        for n in range(7):
            assert_equal(model, ids + tokens[:n], ([tokens[n]], logprobs[n : n + 1]), 1)


async def test_a_multimodal_wrapper_serves_text_and_refuses_pictures(tmp_path, caplog):
    text = tiny_settings(transformers.Gemma3TextConfig) | MIXED
    vision = tiny_settings(transformers.SiglipVisionConfig) | {"image_size": 32}
    parts = {"text_config": text, "vision_config": vision, "mm_tokens_per_image": 4}
    model = write_tiny(tmp_path, "gemma3", image_token_index=290, **parts)
    model.config.text_config.dtype = model.config.dtype = torch.bfloat16
    model.config.save_pretrained(tmp_path)
    assert "language_model.model." in (tmp_path / "model.safetensors.index.json").read_text()
    caplog.set_level(logging.WARNING, "mstar")
    async with tiny_engine(tmp_path) as engine:
        await check(engine, model)
        with pytest.raises(BadRequest, match="image"):
            await reply_to(engine, Media("image", encoded(circle("red", (32, 32)))), "What?")
    assert "without model.vision_tower, model.multi_modal_projector" in caplog.text


@pytest.mark.parametrize(
    ("family", "settings"), [("qwen2", {"max_window_layers": 1}), ("qwen3_moe", {})]
)
async def test_native_families_have_sliding_windows(tmp_path, family, settings):
    model = write_tiny(tmp_path, family, use_sliding_window=True, **settings)
    async with tiny_engine(tmp_path, family) as engine:
        assert WINDOW in engine.model.resources["kv_cache"].windows
        await check(engine, model)


def write_config(folder, model_type, **settings):
    kind = transformers.CONFIG_MAPPING[model_type]
    kind(**tiny_settings(kind) | settings).save_pretrained(folder)
    return Checkpoint(folder)


@pytest.mark.parametrize(
    ("model_type", "settings", "cause"),
    [
        ("bloom", {}, "ALiBi"),
        ("falcon", {"alibi": True}, "ALiBi"),
        ("mpt", {}, "outside the attention interface"),
        ("rwkv", {}, "attention interface|recurrent"),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "layers of type conv"),
        ("gpt_oss", {}, "attention sinks"),
        ("llama4_text", {}, "chunked_attention"),
        ("llama4_text", NO_CHUNKS, "position_ids"),
        ("bart", {}, "encoder-decoder"),
        ("bart", {"is_encoder_decoder": False, "decoder_layers": 1}, "position_ids"),
        ("roberta", {}, "neither causal nor a sliding window"),
        ("roberta", {"is_decoder": True}, "positions from 0"),
        ("vit", {}, "no causal language model"),
    ],
)
def test_what_would_be_wrong_is_refused_by_name(tmp_path, model_type, settings, cause):
    checkpoint = write_config(tmp_path, model_type, **settings)
    with pytest.raises(StartupError, match=f"model type '{model_type}'.*({cause})"):
        Deployment(parse_config({"model": "transformers"}), checkpoint)


def test_only_modules_that_compute_the_same_are_replaced(tmp_path):
    def found(model_type, **settings):
        inspected = find_architecture(write_config(tmp_path, model_type, **settings))
        own = inspected.replacements
        fused = sum(call.fuses_rope for call in inspected.calls)
        return len(own.qkv), fused, set(own.gated_mlps.values()), set(own.norms.values())

    assert found("llama", rms_norm_eps=1e-5) == (2, 2, {"silu"}, {(1e-5, False)})
    assert found("gemma") == (2, 2, {"gelu"}, {(1e-6, True)})
    # Its RoPE pairs neighbouring channels, and its norms subtract the mean.
    assert found("cohere", hidden_act="gelu") == (2, 0, set(), set())


@pytest.mark.parametrize("model_type", ["phimoe", "aria_text"])
def test_a_forward_that_uses_the_host_is_not_captured(tmp_path, model_type):
    """The first computes RoPE's frequencies there, and the second counts each expert's tokens."""
    assert not find_architecture(write_config(tmp_path, model_type)).capturable


def test_a_model_of_billions_of_weights_is_inspected_without_them(tmp_path):
    transformers.MixtralConfig().save_pretrained(tmp_path)
    found = find_architecture(Checkpoint(tmp_path))
    assert (len(found.calls), len(found.replacements.experts), found.capturable) == (32, 32, True)


OWN_CODE = """
from pathlib import Path
from transformers import MistralConfig, MistralForCausalLM

Path({ran!r}).touch()

class OwnConfig(MistralConfig):
    model_type = "own"

class OwnModel(MistralForCausalLM):
    config_class = OwnConfig

    def forward(self, *args, **kwargs):
        output = super().forward(*args, **kwargs)
        output.logits *= 2
        return output
"""


async def test_a_checkpoints_own_code_runs_only_if_it_is_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "m"))
    model, checkpoint = write_tiny(tmp_path, "mistral"), Checkpoint(tmp_path)
    (tmp_path / "own.py").write_text(OWN_CODE.format(ran=str(tmp_path / "ran")))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    config = checkpoint.read("config.json", dict) | {"model_type": "own", "auto_map": classes}
    checkpoint.write("config.json", config)
    with pytest.raises(StartupError, match="--trust-remote-code"):
        await tiny_engine(tmp_path).start()
    assert not (tmp_path / "ran").exists()
    with torch.no_grad():
        model.lm_head.weight *= 2
    async with tiny_engine(tmp_path, trust_remote_code=True) as engine:
        await check(engine, model)


async def test_outdated_code_gives_way_to_transformers_own_class(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "m"))
    model = write_tiny(tmp_path, "phi3", auto_map={"AutoModelForCausalLM": "old.Phi3ForCausalLM"})
    (tmp_path / "old.py").write_text("raise ImportError('it needs transformers 4')")
    async with tiny_engine(tmp_path, trust_remote_code=True) as engine:
        await check(engine, model)
    assert "it needs transformers 4" in caplog.text
