"""Where `write_configs` finds a family's presets."""

import pytest

from mstar.graph import Checkpoint, ConfigError, Model
from mstar.processing.presets import read_preset
from mstar.registry import find_family


def test_a_subclass_takes_the_presets_of_its_nearest_base():
    class Tuned(find_family("qwen3")):
        pass

    assert read_preset(Tuned, "tiny")["config.json"]["model_type"] == "qwen3"


def test_a_family_without_presets_asks_for_weights(tmp_path):
    class Bare(Model):
        pass

    with pytest.raises(ConfigError, match="Bare has no built-in sizes"):
        Bare.write_configs(Checkpoint(tmp_path), tiny=True)
