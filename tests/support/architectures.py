"""Tiny checkpoints of any of transformers' decoders, and a check of the engine against them."""

import asyncio
import dataclasses

import torch
import transformers

from mstar.graph import Checkpoint, write_toy_tokenizer
from tests.support.engines import chunks_of, engine_for

VOCAB, WINDOW = 300, 10
# Each is set where a config has the key.
_SIZES = {
    VOCAB: "vocab_size vocab_size_per_layer_input",
    256: "max_position_embeddings",
    96: "intermediate_size ffn_dim n_inner decoder_ffn_dim intermediate_size_mlp dff",
    64: "hidden_size word_embed_proj_dim",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "kv_lora_rank q_lora_rank expert_ffn_hidden_size ffn_hidden_size",
    16: "head_dim v_head_dim qk_nope_head_dim",
    WINDOW: "sliding_window",
    8: "qk_rope_head_dim rotary_dim hidden_size_per_layer_input",
    4: "num_attention_heads num_local_experts num_experts n_routed_experts",
    2: "num_hidden_layers num_key_value_heads num_experts_per_tok sliding_window_pattern",
    1: "n_group topk_group first_k_dense_replace",
    0: "pad_token_id bos_token_id num_kv_shared_layers",
    VOCAB - 1: "eos_token_id",
}


def tiny_settings(kind):
    """The keys of a small model of this config class."""
    keys = {field.name for field in dataclasses.fields(kind)}
    named = (
        (kind.attribute_map.get(n, n), size) for size, own in _SIZES.items() for n in own.split()
    )
    settings = {name: size for name, size in named if name in keys}
    if "kv_lora_rank" in settings:
        settings |= {"num_key_value_heads": 4, "qk_rope_head_dim": 8}
        settings.pop("head_dim", None)
    for name, part in kind.sub_configs.items():
        if part is not transformers.AutoConfig:
            settings[name] = tiny_settings(part)
    return settings


def tiny_engine(folder, family="transformers", cache=(), attention=(), **config):
    """Its prompts take several chunks, and its pages are shorter than the window."""
    resources = {"kv_cache": {"max_num_pages": 400, "page_size": 4, **dict(cache)}}
    resources["attn"] = dict(attention)
    return engine_for(family, folder, max_batch_tokens=24, resources=resources, **config)


def write_tiny(folder, model_type, auto=transformers.AutoModelForCausalLM, **overrides):
    """Gives the model that it has saved."""
    kind = transformers.CONFIG_MAPPING[model_type]
    config = kind(**tiny_settings(kind) | overrides)
    with torch.device("meta"):
        assert auto.from_config(config).num_parameters() < 20e6
    torch.manual_seed(0)
    model = auto.from_config(config, attn_implementation="eager")
    # Stock initialisation leaves norms at one and biases at zero, which would hide mistakes.
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1:
            parameter.data.normal_(0, 1.2 * parameter.shape[-1] ** -0.5)
        else:
            parameter.data.normal_(float(name.endswith("weight")), 0.2)
    model.save_pretrained(folder, max_shard_size="200KB")
    write_toy_tokenizer(Checkpoint(folder), VOCAB, ["<|end|>"])
    return model.requires_grad_(False).eval()


async def generate(engine, ids, count, **options):
    """Greedy tokens and their log probabilities."""
    options |= {"temperature": 0, "ignore_eos": True, "logprobs": 0}
    chunks = await chunks_of(engine, raw=ids, max_output_tokens=count, **options)
    tokens = [token for chunk in chunks for token in chunk.token_ids]
    return tokens, torch.tensor([entry.chosen for chunk in chunks for entry in chunk.logprobs])


def assert_equal(model, ids, reply, count):
    """In one forward of transformers, which gives each token as `generate` would have."""
    tokens, logprobs = reply
    whole = torch.tensor([ids + tokens[:-1]])
    expected = model(whole, use_cache=False).logits[0, len(ids) - 1 :].log_softmax(1).max(1)
    assert (tokens, len(tokens)) == (expected.indices.tolist(), count)
    torch.testing.assert_close(logprobs, expected.values, atol=2e-4, rtol=0)


def prompts(*lengths):
    """All begin alike, so that later ones find pages in the prefix cache."""
    generator = torch.Generator().manual_seed(0)
    shared, *own = torch.randint(
        3, 250, (len(lengths) + 1, max(lengths)), generator=generator
    ).tolist()
    return [shared[: n // 2] + rest[n // 2 : n] for n, rest in zip(lengths, own, strict=True)]


async def check(engine, model, count=6, **options):
    """One prompt alone, and then a mixed batch. Most are longer than the window."""
    first, *others = prompts(37, 45, 1, 9, 26)
    assert_equal(model, first, await generate(engine, first, count, **options), count)
    replies = await asyncio.gather(*(generate(engine, ids, count, **options) for ids in others))
    for ids, reply in zip(others, replies, strict=True):
        assert_equal(model, ids, reply, count)
