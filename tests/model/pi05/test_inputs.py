"""What Pi0.5 makes of its config, its statistics and a robot's entries."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from openpi_client.image_tools import resize_with_pad
from safetensors.numpy import save_file
from tokenizers import Tokenizer

from mstar.config.strict import convert
from mstar.engine import download
from mstar.graph import BadRequest, Checkpoint, ConfigError, Media, StartupError
from mstar.media.raw import picture_file
from mstar.model.pi05.config import Settings
from mstar.model.pi05.model import Pi05, Pi05Options
from mstar.model.pi05.observations import letterbox
from mstar.model.pi05.statistics import load_statistics
from tests.support.samples import circle, encoded

LOW, HIGH = [-2.0, 0.0, 10.0], [2.0, 1.0, 30.0]
QUANTILES = {"q01": LOW, "q99": HIGH, "mean": [9.0] * 3, "std": [9.0] * 3}
OPENPI = {"norm_stats": {"state": QUANTILES, "actions": QUANTILES}}
RED, GREEN, BLUE = (np.full((56, 56, 3), colour, np.uint8) for colour in 255 * np.eye(3))


def model_in(folder, config=None, **settings):
    Pi05.write_configs(checkpoint := Checkpoint(folder), tiny=True)
    checkpoint.write("config.json", checkpoint.read("config.json", dict) | (config or {}))
    return Pi05(checkpoint, convert(settings, Settings, ConfigError))


def prepared(model, observation):
    request = model.read_observation({"prompt": "Wave"} | observation)
    return model.prepare(request, convert(request.options, Pi05Options, BadRequest))


def text_of(model, prompt):
    return model.tokenizer.decode(prompt.ids.tolist(), special=True)


@pytest.mark.parametrize("size", [(180, 320), (333, 100), (20, 21), (56, 56)])
def test_pictures_are_resized_as_openpis_client_does(size):
    pixels = np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8)
    actual = letterbox(Media("image", picture_file(pixels)), 56)
    np.testing.assert_array_equal(actual, resize_with_pad(pixels, 56, 56))


def lerobots_resize(pixels, side):
    """The calls that LeRobot's `resize_with_pad_torch` makes, on floats from 0 to 1."""
    ratio = max(pixels.shape[:2]) / side
    height, width = (int(length / ratio) for length in pixels.shape[:2])
    planes = torch.tensor(pixels).permute(2, 0, 1)[None] / 255
    planes = F.interpolate(planes, (height, width), mode="bilinear", align_corners=False)
    left, top = (side - width) // 2, (side - height) // 2
    padded = F.pad(planes, (left, side - width - left, top, side - height - top))
    return 255 * padded[0].permute(1, 2, 0).numpy()


@pytest.mark.parametrize("size", [(480, 640), (333, 100), (20, 21), (56, 56)])
def test_pictures_are_resized_as_the_library_that_saved_the_policy_does(tmp_path, size):
    pixels = np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8)
    observation = {"image/base_0_rgb": pixels, "state": [0]}
    [lerobots] = prepared(model_in(tmp_path), observation).pixels
    np.testing.assert_allclose(lerobots, lerobots_resize(pixels, 56), atol=0.52)
    [openpis] = prepared(model_in(tmp_path, {"type": None}), observation).pixels
    np.testing.assert_array_equal(openpis, resize_with_pad(pixels, 56, 56))


def flat(separator, *features):
    return {f"{f}{separator}{name}": v for f in features for name, v in QUANTILES.items()}


@pytest.mark.parametrize(
    ("file", "content", "named"),
    [
        ("norm_stats.json", OPENPI, False),
        ("assets/lab/arm/norm_stats.json", OPENPI, False),
        ("processor_config.json", flat("_", "state", "actions") | {"chunk_size": 50}, False),
        ("meta/stats.json", {"observation.state": QUANTILES, "action": QUANTILES}, True),
        ("own.safetensors", flat(".", "observation.state", "action"), True),
    ],
)
def test_statistics_come_from_each_librarys_file(tmp_path, file, content, named):
    if file.endswith(".json"):
        Checkpoint(tmp_path).write(file, content)
    else:
        save_file({name: np.float32(value) for name, value in content.items()}, tmp_path / file)
    statistics = load_statistics(Checkpoint(tmp_path), file if named else None, {})
    np.testing.assert_allclose(
        statistics.state.normalise(np.array([-2, 0.75, 30])), [-1, 0.5, 1], 1e-5
    )
    np.testing.assert_allclose(
        statistics.actions.restore(np.array([[1, -1, 0]])), [[2, 0, 20]], 1e-5
    )


def test_lerobots_other_ways_to_normalise(tmp_path):
    both = QUANTILES | {"min": [0, 0, 0], "max": [2, 4, 8]}
    Checkpoint(tmp_path).write("stats.json", {"observation.state": both, "action": both})

    def load(**modes):
        return load_statistics(Checkpoint(tmp_path / "elsewhere"), f"{tmp_path}/stats.json", modes)

    statistics = load(STATE="MEAN_STD", ACTION="MIN_MAX")
    assert statistics.state.normalise(np.array([9, 18, -9])).tolist() == [0, 1, -2]
    assert statistics.actions.restore(np.zeros(3)).tolist() == [1, 2, 4]
    assert load(STATE="IDENTITY").state is None
    with pytest.raises(StartupError, match="lacks the statistic 'q10'"):
        load(ACTION="QUANTILE10")


@pytest.mark.parametrize(
    ("files", "named", "cause"),
    [
        ({}, "absent.json", "No such file"),
        ({"a.json": [1]}, "a.json", "Expected `object`"),
        ({"a.json": {"state": QUANTILES}}, "a.json", "no statistics of the actions"),
        ({"a.json": {"action": {"q01": HIGH, "q99": LOW}}}, "a.json", "lows below highs"),
        ({f"assets/{r}/norm_stats.json": OPENPI for r in "ab"}, None, "assets/a/.*, assets/b/"),
    ],
)
def test_unusable_statistics_stop_the_start(tmp_path, files, named, cause):
    for name, content in files.items():
        Checkpoint(tmp_path).write(name, content)
    with pytest.raises(StartupError, match=cause):
        model_in(tmp_path, norm_stats=named).warm_up()


def test_weights_with_no_statistics_are_served_with_a_warning(tmp_path, caplog):
    assert not model_in(tmp_path).describe()["has_norm_stats"]
    assert "model_kwargs.norm_stats" in caplog.text


def test_padded_statistics_take_the_robots_own_state(tmp_path):
    padded = {name: values + [0] * 29 for name, values in QUANTILES.items()}
    Checkpoint(tmp_path).write(
        "norm_stats.json", {"norm_stats": {"state": padded, "actions": padded}}
    )
    model = model_in(tmp_path, relative_actions=[0, 2], action_dim=4)
    prompt = prepared(model, {"image/base_0_rgb": RED, "state": [-3, 0.501, 31]})
    assert text_of(model, prompt) == "<bos>Task: Wave, State: -1 128 255;\nAction: "
    assert prompt.origin.tolist() == [-3, 0, 31, 0]
    with pytest.raises(BadRequest, match="has 2 values, and this model's robot has 3"):
        prepared(model, {"image/base_0_rgb": RED, "state": [0, 0]})


def test_a_model_that_was_trained_on_the_bare_task(tmp_path):
    model = model_in(tmp_path, {"action_horizon": 10, "action_dim": 32}, discrete_state_input=False)
    prompt = prepared(model, {"image/base_0_rgb": RED, "state": [0.5], "prompt": "Open_it"})
    assert (text_of(model, prompt), model.describe()["action_horizon"]) == ("<bos>Open it\n", 10)


DROID = {
    "observation/wrist_image_left": BLUE,
    "observation/exterior_image_1_left": RED,
    "observation/exterior_image_2_left": GREEN,
    "observation/gripper_position": 0.5,
    "observation/joint_position": np.zeros(1),
}
LIBERO = {
    "observation/image": RED.transpose(2, 0, 1) / 255,
    "observation/wrist_image": encoded(circle().resize((56, 56)).point(lambda _: 0)),
    "observation/state": np.array([0, 0.5]),
}
MASKED = {
    "image/base_0_rgb": RED,
    "image/left_wrist_0_rgb": GREEN,
    "image/right_wrist_0_rgb": BLUE,
    "image_mask/left_wrist_0_rgb": False,
    "state": [0, 0.5],
}
FEATURES = {f"observation.images.{name}": {"type": "VISUAL", "shape": [3]} for name in "zya"}
LEROBOT = {"observation.images.a": BLUE, "observation.images.z": RED, "observation.state": [0, 0.5]}
NAMED = {"cameras": ["top", "hand"], "state_keys": ["arm", "grip"]}


@pytest.mark.parametrize(
    ("observation", "settings", "second", "columns"),
    [
        (DROID, {}, BLUE, 8),
        (DROID, {"action_dim": 9}, BLUE, 9),
        (LIBERO, {}, 0 * BLUE, 7),
        (MASKED, {}, BLUE, 32),
        (LEROBOT, {}, BLUE, 32),
        ({"hand": BLUE, "top": RED, "grip": 0.5, "arm": [0]}, NAMED, BLUE, 32),
    ],
)
def test_each_kind_of_client_is_understood(tmp_path, observation, settings, second, columns):
    model = model_in(tmp_path, {"input_features": FEATURES}, **settings)
    prompt = prepared(model, observation)
    np.testing.assert_array_equal(prompt.pixels, [RED, second])
    assert text_of(model, prompt) == "<bos>Task: Wave, State: 128 192;\nAction: "
    assert len(prompt.origin) == columns


def save_steps(folder, **steps):
    listed = [{"registry_name": name, "config": config} for name, config in steps.items()]
    listed.append({"registry_name": "to_batch_processor", "config": {}})
    Checkpoint(folder).write("policy_preprocessor.json", {"steps": listed})


def test_lerobots_rename_map_decides_which_camera_is_which(tmp_path):
    top, z, a = (f"observation.images.{name}" for name in ("top", "z", "a"))
    names = {top: a, a: z, "joints": "observation.state"}
    save_steps(tmp_path, rename_observations_processor={"rename_map": names})
    model = model_in(tmp_path, {"input_features": FEATURES})
    prompt = prepared(model, {top: BLUE, a: RED, "joints": [0, 0.5]})
    np.testing.assert_array_equal(prompt.pixels, [RED, BLUE])
    assert "State: 128 192;" in text_of(model, prompt)
    with pytest.raises(BadRequest, match="send only one"):
        prepared(model, {a: RED, z: RED, "joints": [0]})


def test_lerobots_saved_steps_win_over_its_config(tmp_path):
    both = QUANTILES | {"min": [0, 0, 0], "max": [2, 4, 8]}
    Checkpoint(tmp_path).write("stats.json", {"observation.state": both, "action": both})
    joints = {"enabled": True, "exclude_joints": ["b"], "action_names": [*"abc"]}
    steps = {
        "normalizer_processor": {"norm_map": {"STATE": "MIN_MAX", "ACTION": "MIN_MAX"}},
        "relative_actions_processor": joints,
        "tokenizer_processor": {"max_length": 99},
    }
    save_steps(tmp_path, **steps)
    config = {"normalization_mapping": {"STATE": "QUANTILES", "ACTION": "QUANTILES"}}
    model = model_in(tmp_path, config, norm_stats="stats.json")
    prompt = prepared(model, {"image/base_0_rgb": RED, "state": [1, 1, 6]})
    assert "State: 128 64 192;" in text_of(model, prompt)
    assert (prompt.origin.tolist(), model.config.tokenizer_max_length) == ([1, 0, 6], 99)
    save_steps(tmp_path, image_crop_resize_processor={"resize_size": [8, 8]})
    with pytest.raises(StartupError, match="unsupported step 'image_crop_resize_processor'"):
        model_in(tmp_path)


def test_unclear_observations_are_refused(tmp_path):
    model, wrist = model_in(tmp_path), "observation/wrist_image_left"
    for observation, cause in [
        ({"camera": RED}, "no known camera"),
        ({k: v for k, v in DROID.items() if k != wrist}, f"lacks '{wrist}'"),
        (MASKED | {"image/left_wrist": RED}, "unknown camera 'image/left_wrist'"),
        (DROID | {wrist: RED[..., 0]}, "height, width, 3"),
        (DROID | {wrist: RED[:0]}, "height, width, 3"),
        (DROID | {wrist: RED.astype(float)}, "floats from 0 to 1"),
        (DROID | {wrist: RED.astype(int)}, "must hold uint8"),
        (MASKED | {"state": np.zeros((2, 2))}, "one short row"),
        (MASKED | {"state": "up"}, "one short row"),
        (MASKED | {"state": [1e300]}, "finite in float32"),
        (DROID | {"prompt": None}, "'prompt'"),
    ]:
        with pytest.raises(BadRequest, match=cause):
            prepared(model, observation)


def test_a_token_beyond_the_embeddings_is_spelt_out(tmp_path):
    """PaliGemma's <image> is one."""
    model, asked = model_in(tmp_path), DROID | {"prompt": "Fetch <image>"}
    without = prepared(model_in(tmp_path), asked).prompt_tokens
    tokenizer = Tokenizer.from_file(path := str(tmp_path / "tokenizer.json"))
    tokenizer.add_special_tokens(["<image>"])
    tokenizer.save(path)
    assert prepared(model, asked).prompt_tokens == without


@pytest.mark.parametrize(
    ("config", "settings", "cause"),
    [
        ({"type": "pi0"}, {}, "'pi0'"),
        ({"paligemma_variant": "gemma_2b_lora"}, {}, "gemma_2b_lora"),
        ({"use_visual_memory": True}, {}, "memory"),
        ({"dit_config": None}, {}, "the same layers"),
        ({}, {"action_dim": 33}, "32 columns"),
        ({}, {"cameras": ["top"]}, "go together"),
    ],
)
def test_what_cannot_be_served_is_named(tmp_path, config, settings, cause):
    with pytest.raises((StartupError, ConfigError), match=cause):
        model_in(tmp_path, config, **settings)


def test_only_the_tokenizer_is_borrowed_and_only_when_needed(tmp_path, monkeypatch):
    fetched = {}

    def fetch(source, cache_dir, with_weights, *_):
        fetched[source] = with_weights
        (folder := tmp_path / source.replace("/", "-")).mkdir(exist_ok=True)
        return Checkpoint(folder)

    monkeypatch.setattr(download, "fetch", fetch)
    download.resolve_weights(Pi05, None, tmp_path / "first", None)
    assert fetched == {"lerobot/pi05_base": True, "google/paligemma-3b-pt-224": False}
    fetched.clear()
    (tmp_path / "lerobot-pi05_base" / "tokenizer.json").write_text(json.dumps({}))
    download.resolve_weights(Pi05, None, tmp_path / "second", None)
    assert list(fetched) == ["lerobot/pi05_base"]


@pytest.mark.parametrize(("asked", "limits"), [(2, (2, 2)), (16, (16, 4))])
def test_a_setting_bounds_every_step(tmp_path, asked, limits):
    nodes = model_in(tmp_path, observations_per_step=asked).nodes.values()
    assert {(node.max_batch, node.max_cpu_batch) for node in nodes} == {limits}
