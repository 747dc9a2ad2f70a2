"""The paths that PEFT writes for one layer, with different classes and versions of transformers."""

import pytest

from mstar.errors import StartupError
from mstar.lora.names import match_layers, without_wrappers

SHAPE = (8, 8)
OMNI = ["thinker.model.layers.0.q", "talker.model.layers.0.q", "thinker.visual.blocks.0.qkv"]
TTS = ["talker.model.layers.0.q", "talker.code_predictor.model.layers.0.q"]


def matched(key, layers):
    module = without_wrappers(f"base_model.model.{key}")
    return match_layers({module: SHAPE}, dict.fromkeys(layers, SHAPE))[module]


@pytest.mark.parametrize(
    ("key", "layers"),
    [
        ("layers.0.q", ["model.layers.0.q"]),
        ("model.layers.0._checkpoint_wrapped_module.q", ["model.layers.0.q"]),
        ("model.layers.0.q", ["model.language_model.layers.0.q", "model.visual.layers.0.q"]),
        ("model.language_model.layers.0.q", ["language_model.model.layers.0.q"]),
        ("model.vision_tower.encoder.fc1", ["vision_tower.vision_model.encoder.fc1"]),
        ("transformer.h.0.attn.c_attn", ["h.0.attn.c_attn"]),
        ("model.layers.0.q", OMNI),
        ("code_predictor.model.layers.0.q", TTS[::-1]),
        ("model.multi_modal_projector.linear_1", ["thinker.audio_tower.proj1"]),
        ("model.paligemma_with_expert.gemma_expert.model.layers.0.q", ["model.dit.layers.0.q"]),
    ],
)
def test_a_path_finds_its_layer(key, layers):
    assert matched(key, layers) == layers[0]


def test_a_path_that_fits_two_parts_is_refused():
    with pytest.raises(StartupError, match=r"'talker' and 'talker\.code_predictor' alike"):
        matched("model.layers.0.q", TTS)
