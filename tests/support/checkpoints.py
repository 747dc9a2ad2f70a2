"""Checkpoints for tests: the real ones, and tiny ones that transformers writes."""

import functools
import os

import torch

from mstar.graph import Checkpoint, write_toy_tokenizer

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
# A folder can stand in on a machine with no network.
WHISPER = os.environ.get("MSTAR_TEST_WHISPER", "openai/whisper-tiny")

VOCAB, WIDTH = 509, 96
END_TOKEN = VOCAB - 1


def write_tiny_decoder(folder, model_type, **overrides):
    from transformers import AutoConfig, AutoModelForCausalLM

    settings = {
        "vocab_size": VOCAB,
        "hidden_size": WIDTH,
        "intermediate_size": 160,
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "head_dim": 64,
        "max_position_embeddings": 1024,
        "eos_token_id": END_TOKEN,
        "bos_token_id": None,
    }
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(model_type, **settings | overrides)
    )
    # Stock initialisation leaves norms at one and biases at zero, which would hide mistakes.
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1:
            parameter.data.normal_(0, 1.5 * parameter.shape[1] ** -0.5, generator=generator)
        else:
            parameter.data.normal_(float(name.endswith("weight")), 0.2, generator=generator)
    model.requires_grad_(False).eval().save_pretrained(folder, max_shard_size="500KB")
    write_toy_tokenizer(Checkpoint(folder), VOCAB, ["<|end|>"])
    return model


def greedy(model, ids, count, **inputs):
    """What transformers generates, without the end token."""
    ids = torch.as_tensor(ids).reshape(1, -1)
    inputs.setdefault("attention_mask", torch.ones_like(ids))
    output = model.generate(ids, do_sample=False, max_new_tokens=count, pad_token_id=0, **inputs)
    tokens = output[0, ids.shape[1] :].tolist()
    return tokens[:-1] if tokens[-1] == model.generation_config.eos_token_id else tokens


def greedy_after(model, ids, guess, count, **inputs):
    """Equals `guess` exactly when `greedy` does, in one pass over the weights for all tokens."""
    inputs["input_ids"] = whole = torch.tensor([[*ids, *guess]])
    inputs["attention_mask"] = torch.ones_like(whole)
    tokens = model(**inputs).logits[0, len(ids) - 1 :][:count].argmax(1).tolist()
    end = model.generation_config.eos_token_id
    return tokens[: tokens.index(end)] if end in tokens else tokens


def real_reference(kind, name):
    """transformers' float32 model, with products by oneDNN: MKL's take thrice as long on AMD."""
    model = kind.from_pretrained(name, dtype=torch.float32).requires_grad_(False)
    for module in model.modules():
        if type(module) is torch.nn.Linear and torch.backends.mkldnn.is_available():
            module.forward = functools.partial(_product, module)
    return model


def _product(layer, x):
    return torch.ops.mkldnn._linear_pointwise(x, layer.weight, layer.bias, "none", [], "")
