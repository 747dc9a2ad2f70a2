"""Tiny checkpoints that transformers saves, and our modules built from them in this process."""

import msgspec
import torch
import transformers

from mstar.graph import Checkpoint, TokenNode
from mstar.layers import Weights
from mstar.registry import find_family

CLASSES = {
    "llama": "LlamaForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
    "smolvlm": "Idefics3ForConditionalGeneration",
    "qwen3_5": "Qwen3_5ForConditionalGeneration",
    "qwen3_asr": "Qwen3ASRForConditionalGeneration",
    "qwen3_omni": "Qwen3OmniMoeForConditionalGeneration",
    "whisper": "WhisperForConditionalGeneration",
}


def edit(folder, name="config.json", **changes):
    checkpoint = Checkpoint(folder)
    checkpoint.write(name, (checkpoint.read(name, dict) if checkpoint.has(name) else {}) | changes)


def write_configs(folder, family, **changes):
    find_family(family).write_configs(Checkpoint(folder), tiny=True)
    edit(folder, **changes)


def fresh_model(folder, family):
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(folder)
    model = getattr(transformers, CLASSES[family])(config).requires_grad_(False).eval()
    for name, parameter in model.named_parameters():
        # transformers leaves the Talker's experts as they were in memory, which may be NaN.
        if name.startswith("talker.") and (".experts." in name or ".mlp.gate." in name):
            parameter.normal_(std=0.02)
    return model


def theirs(folder, family):
    return getattr(transformers, CLASSES[family]).from_pretrained(folder).requires_grad_(False)


def ours(folder, family):
    kind = find_family(family)
    return kind(Checkpoint(folder), msgspec.convert({}, kind.settings_type))


def our_decoder(folder, family, dtype=torch.float32):
    node = next(n for n in ours(folder, family).nodes.values() if isinstance(n, TokenNode))
    weights = Weights(Checkpoint(folder), torch.device("cpu"), dtype)
    with weights.as_default(), torch.no_grad():
        return node.build(weights)
