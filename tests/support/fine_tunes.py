"""A base, an adapter that PEFT made for it, and a checkpoint in which PEFT merged the two."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from mstar.engine.download import fetch
from mstar.graph import Checkpoint
from mstar.registry import find_family
from tests.support.adapters import write_adapter
from tests.support.checkpoints import SMOLLM, WHISPER


@dataclass
class FineTune:
    base: str
    adapter: Path
    merged: Path | None = None


def fine_tune(model, base, folder, **config):
    """For a model of transformers', which `base` holds."""
    merged = write_adapter(model, folder / "adapter", **config)
    source = fetch(str(base), None, with_weights=False).folder
    weights = shutil.ignore_patterns("*.safetensors*", "*.bin")
    (target := folder / "merged").mkdir()
    merged.save_pretrained(target)
    shutil.copytree(source, target, ignore=_in_root(source, weights), dirs_exist_ok=True)
    return FineTune(str(base), folder / "adapter", target)


def _in_root(root, ignore):
    return lambda folder, names: ignore(folder, names) if Path(folder) == root else ()


def smollm2(folder):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    return fine_tune(model, SMOLLM, folder, strength=0.1)


def whisper(folder):
    from transformers import WhisperForConditionalGeneration

    model = WhisperForConditionalGeneration.from_pretrained(WHISPER, dtype=torch.float32)
    targets = ["q_proj", "v_proj", "fc1"]
    return fine_tune(model, WHISPER, folder, strength=0.3, target_modules=targets)


def orpheus(folder):
    from tests.model.test_orpheus import Oracle

    (base := folder / "base").mkdir()
    return fine_tune(Oracle(base)._llm, base, folder)


def qwen3_tts(folder):
    from tests.support.qwen3_tts import Reference, modules

    (base := folder / "base").mkdir()
    merged = write_adapter(modules(talker=Reference(base).talker), folder / "adapter")
    target = shutil.copytree(base, folder / "merged")
    save_file(
        load_file(base / "model.safetensors") | merged.state_dict(), target / "model.safetensors"
    )
    return FineTune(str(base), folder / "adapter", target)


def adapter_for_tiny(family, auto_class, folder, **config):
    """For the family's random weights `tiny`, which transformers cannot merge it into."""
    from transformers import AutoConfig

    (configs := folder / "configs").mkdir(parents=True)
    find_family(family).write_configs(Checkpoint(configs), tiny=True)
    model = auto_class.from_config(AutoConfig.from_pretrained(configs))
    write_adapter(model, folder, **{"strength": 5} | config)
    return folder


def one_layer(path, inputs, outputs, folder):
    """For the random weights `tiny` of a family that transformers lacks."""
    model = torch.nn.Linear(inputs, outputs, bias=False)
    for name in reversed(path.split(".")):
        model = torch.nn.ModuleDict({name: model})
    write_adapter(model, folder / "adapter", strength=5, target_modules=[path])
    return FineTune("tiny", folder / "adapter")
