"""LoRA adapters that PEFT saves, and the models that they must equal."""

import copy
import warnings

import torch

PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def write_adapter(model, folder, seed=0, strength=0.5, saving=None, merge=True, **config):
    """Saves a random adapter for `model`, which stays as it is, and gives the merged model.

    `config` is for `LoraConfig`, and `saving` for `save_pretrained`. Each change is about
    `strength` times as large as its weight. Merging cannot keep a tied head apart from its
    embedding, so for those `merge=False` gives PEFT's own model.
    """
    from peft import LoraConfig, get_peft_model
    from peft.tuners.lora import LoraLayer

    # Only the merge changes weights, so without it the copy can share them.
    shared = {} if merge else {id(weight): weight for weight in model.parameters()}
    generator = torch.Generator().manual_seed(seed)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        settings = LoraConfig(**{"r": 4, "lora_alpha": 8, "target_modules": PROJECTIONS} | config)
        adapted = get_peft_model(copy.deepcopy(model, shared), settings)
        for layer in (part for part in adapted.modules() if isinstance(part, LoraLayer)):
            size = strength * layer.get_base_layer().weight.std() / layer.scaling["default"]
            for name, factor in layer.named_parameters():
                if "lora_" in name:
                    spread = (size / layer.r["default"] ** 0.5) ** 0.5
                    factor.normal_(0, float(spread), generator=generator)
        # Left to itself, PEFT would also ask the hub whether the vocabulary has changed.
        targeted = {"embed_tokens", "lm_head"} & set(settings.target_modules)
        adapted.save_pretrained(
            folder, **{"save_embedding_layers": bool(targeted)} | (saving or {})
        )
        result = adapted.merge_and_unload() if merge else adapted.get_base_model()
    return result.requires_grad_(False).eval()
