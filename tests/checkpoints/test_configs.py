"""A config, and a processor's settings, mean what transformers makes of them."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from mstar.errors import StartupError
from mstar.graph import Checkpoint, Media
from mstar.model.common.qwen_vision.views import VisionProcessor
from mstar.model.smolvlm.tiles import Tiler
from tests.checkpoints.folders import edit, fresh_model, our_decoder, ours, theirs, write_configs
from tests.support.checkpoints import greedy, write_tiny_decoder
from tests.support.engines import engine_for, reply_to
from tests.support.samples import encoded

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
PLAIN = {"rope_type": "default", "rope_theta": 10_000.0}
NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (90, 150, 3), np.uint8))


async def test_yarn_beside_rope_parameters_gives_transformers_reply(tmp_path):
    plain, prompt = write_tiny_decoder(tmp_path, "qwen3"), list(range(70))
    edit(tmp_path, rope_scaling=YARN)
    async with engine_for("qwen3", tmp_path) as engine:
        reply = await reply_to(engine, raw=prompt, max_output_tokens=12)
    assert reply.token_ids == greedy(theirs(tmp_path, "qwen3"), prompt, 12)
    assert reply.token_ids != greedy(plain, prompt, 12)


@pytest.mark.parametrize(
    "changes",
    [
        {"rope_scaling": {"type": "yarn", "factor": 2.0}, "rope_theta": 1e6},
        {"rope_parameters": YARN | {"attention_factor": 0.8, "beta_fast": 8, "truncate": False}},
        {"rope_parameters": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5, "beta_slow": 2}},
        {"rope_parameters": PLAIN, "rope_scaling": {"rope_type": "linear", "factor": 2.0}},
        {"rope_parameters": PLAIN | {"partial_rotary_factor": 0.5}},
    ],
)
def test_positions_turn_as_in_transformers(tmp_path, changes):
    write_configs(tmp_path, "llama", **changes)
    (model := fresh_model(tmp_path, "llama")).save_pretrained(tmp_path)
    write_configs(tmp_path, "llama", **changes)
    positions = torch.arange(300)[None]
    expected = [half[0, :, :32] for half in model.model.rotary_emb(torch.zeros(1), positions)]
    actual = our_decoder(tmp_path, "llama").rotary(positions)
    torch.testing.assert_close(list(actual), expected, atol=1e-4, rtol=0)


def test_keys_that_are_left_out_take_transformers_defaults(tmp_path):
    write_configs(tmp_path, "qwen3")
    stated = Checkpoint(tmp_path).read("config.json", dict)
    del stated["head_dim"], stated["max_position_embeddings"]
    Checkpoint(tmp_path).write("config.json", stated)
    config, expected = ours(tmp_path, "qwen3").config, transformers.Qwen3Config()
    assert config.head_size == expected.head_dim
    assert config.max_position_embeddings == expected.max_position_embeddings


def test_a_window_that_no_layer_has_is_no_reason_to_refuse(tmp_path):
    write_configs(tmp_path, "qwen2", use_sliding_window=True, sliding_window=8)
    expected = transformers.AutoConfig.from_pretrained(tmp_path).layer_types
    assert ours(tmp_path, "qwen2").config.layer_types == expected == ["full_attention"] * 2


QUANTIZED = {"quantization_config": {"quant_method": "bitsandbytes"}}
PREPROCESSOR, VIDEO = "preprocessor_config.json", "video_preprocessor_config.json"


@pytest.mark.parametrize(
    ("family", "file", "changes", "cause"),
    [
        ("llama", None, {"hidden_act": "gelu"}, "hidden_act"),
        ("llama", None, {"num_attention_heads": 0}, "config.json"),
        ("llama", None, {"rope_parameters": {"rope_theta": 1e6}, "rope_scaling": YARN}, "merge"),
        *((name, None, QUANTIZED, "quantiz") for name in ("llama", "whisper", "qwen3_omni")),
        ("whisper", PREPROCESSOR, {"hop_length": 320}, "hop_length"),
        ("qwen3_asr", "processor_config.json", {"feature_extractor": {"n_fft": 512}}, "n_fft"),
        ("qwen3_omni", PREPROCESSOR, {"sampling_rate": 8000}, "sampling_rate"),
        ("qwen3_5", PREPROCESSOR, {"do_resize": False}, "do_resize"),
        ("qwen3_5", VIDEO, {"image_std": [1, 1, 1]}, "image_std"),
        ("vjepa2", VIDEO, {"crop_size": 64}, "crop_size"),
    ],
)
def test_what_would_change_the_result_is_refused(tmp_path, family, file, changes, cause):
    write_configs(tmp_path, family)
    edit(tmp_path, file or "config.json", **changes)
    with pytest.raises(StartupError, match=cause):
        ours(tmp_path, family)


def normalised(pixels, settings):
    return (pixels / 255 - settings.mean) / settings.std


def save_only_processor_config(folder, **parts):
    for name in (PREPROCESSOR, VIDEO):
        (folder / name).unlink(missing_ok=True)
    Checkpoint(folder).write("processor_config.json", parts)


@pytest.mark.parametrize("settings", [{"do_normalize": False}, {"rescale_factor": 0.01}])
def test_smolvlm_reads_the_processor_that_transformers_5_saves(tmp_path, settings):
    write_configs(tmp_path, "smolvlm")
    pictures = transformers.Idefics3ImageProcessorPil.from_pretrained(tmp_path, **settings)
    (tmp_path / PREPROCESSOR).unlink()
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path)
    transformers.Idefics3Processor(pictures, tokenizer).save_pretrained(tmp_path)
    assert not (tmp_path / PREPROCESSOR).exists()
    found = ours(tmp_path, "smolvlm").preprocessing
    [tiling] = Tiler(found)(Media("image", encoded(NOISE), detail="high"), 1, 1)
    expected = np.moveaxis(pictures(NOISE)["pixel_values"][0], 1, -1)
    actual = normalised(np.moveaxis(tiling.tiles, 1, -1), found)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_omni"])
def test_qwen_reads_processor_config(tmp_path, family):
    write_configs(tmp_path, family)
    stated = {"min_pixels": 40_000, "resample": 2, "image_mean": 0.2, "patch_size": 16}
    stated |= {"image_std": [0.3, 0.4, 0.5]}
    video = stated | {"fps": 1, "size": {"shortest_edge": 1, "longest_edge": 9999}}
    save_only_processor_config(tmp_path, image_processor=stated, video_processor=video)
    model = ours(tmp_path, family)
    vision = getattr(model.config, "thinker_config", model.config).vision_config
    view = VisionProcessor(vision, model.preprocessing).picture(Media("image", encoded(NOISE)))
    expected = transformers.Qwen2VLImageProcessorPil.from_pretrained(tmp_path)(NOISE)
    assert [1, 2 * view.rows, 2 * view.columns] == list(expected["image_grid_thw"][0])
    patch = np.reshape(expected["pixel_values"][0], (3, 2, 16, 16))[:, 0].transpose(1, 2, 0)
    actual = normalised(view.pixels[0, :16, :16], model.preprocessing)
    np.testing.assert_allclose(actual, patch, atol=1e-5)
    if family == "qwen3_5":
        assert (model._video.fps, model._video.size.longest_edge) == (1, 9999)


def test_vjepa2_reads_processor_config(tmp_path):
    write_configs(tmp_path, "vjepa2")
    stated = {"image_mean": [0.1, 0.2, 0.3], "crop_size": {"height": 32, "width": 32}}
    save_only_processor_config(tmp_path, video_processor=stated)
    assert ours(tmp_path, "vjepa2").normalisation.mean == stated["image_mean"]


def test_generation_settings_fall_back_on_a_nested_config(tmp_path):
    write_configs(tmp_path, "qwen3_5")
    expected = fresh_model(tmp_path, "qwen3_5").generation_config.eos_token_id
    assert Checkpoint(tmp_path).generation(dict)["eos_token_id"] == expected == 510


@pytest.mark.slow
def test_a_frontend_resolves_a_config_once_and_without_torch(tmp_path):
    write_configs(tmp_path, "qwen3", rope_scaling=YARN)
    code = (
        "import json, pathlib, sys; from mstar.graph import Checkpoint;"
        "print(json.dumps(Checkpoint(pathlib.Path(sys.argv[1])).config(dict)));"
        "assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    expected = transformers.AutoConfig.from_pretrained(tmp_path).rope_parameters
    # The second time, a child process would fail.
    for python in (sys.executable, "false"):
        variables = {"XDG_CACHE_HOME": str(tmp_path), "MSTAR_PYTHON": python}
        command = [sys.executable, "-c", code, tmp_path]
        printed = subprocess.check_output(command, env=os.environ | variables)
        assert json.loads(printed)["rope_parameters"] == expected
