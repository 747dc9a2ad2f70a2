import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.qwen_views import tiny_model

SHARD = "model.safetensors-00001-of-00001.safetensors"


@pytest.fixture(scope="package")
def tiny(tmp_path_factory):
    """A checkpoint in the published layout, and the transformers model that saved it."""
    folder = tmp_path_factory.mktemp("qwen3_5")
    kinds = [f"{kind}_attention" for kind in ("linear", "full", "linear", "linear", "full")]
    model = tiny_model(folder, "qwen3_5", num_hidden_layers=5, layer_types=kinds)
    model.save_pretrained(folder)
    (folder / "generation_config.json").unlink()
    tensors = load_file(folder / "model.safetensors") | {"mtp.fc.weight": torch.zeros(2, 2)}
    save_file(tensors, folder / SHARD)
    (folder / "model.safetensors").unlink()
    index = {"weight_map": dict.fromkeys(tensors, SHARD)}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder, model
