"""The tower, its inputs and its positions against transformers, in process."""

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from mstar.graph import BadRequest, Checkpoint, Media, Node
from mstar.kv_cache.hashing import TokenHistory
from mstar.layers import Rotary, Weights
from mstar.layers.attention.dense import DenseRaggedAttention
from mstar.model.common.qwen_vision import network
from mstar.model.common.qwen_vision.config import Areas, Preprocessing, VisionConfig
from mstar.model.common.qwen_vision.positions import UNIT, Timeline, grid
from mstar.model.common.qwen_vision.views import VisionProcessor
from mstar.model.qwen3_omni.thinker import MERGER_NAMES
from mstar.scheduler.output import ScheduledRequest
from mstar.worker.runner.input_builder import InputBuilder
from tests.support.samples import circle, encoded
from tests.support.videos import video

SIZES = {
    "depth": 3,
    "hidden_size": 48,
    "intermediate_size": 40,
    "num_heads": 2,
    "out_hidden_size": 20,
    "patch_size": 4,
    "num_position_embeddings": 25,
    "deepstack_visual_indexes": [0, 1],
}
CONFIG = VisionConfig(
    **SIZES, hidden_act="gelu_pytorch_tanh", temporal_patch_size=2, spatial_merge_size=2
)
PREPROCESSING = Preprocessing(
    size=Areas(400, 3000), image_mean=(0.4, 0.5, 0.6), image_std=(0.3, 0.5, 0.7)
)
VIEWER = VisionProcessor(CONFIG, PREPROCESSING)


def processed(images):
    from transformers import Qwen2VLImageProcessorPil

    processor = Qwen2VLImageProcessorPil(
        size={"shortest_edge": 400, "longest_edge": 3000},
        patch_size=4,
        image_mean=PREPROCESSING.image_mean,
        image_std=PREPROCESSING.image_std,
    )
    inputs = processor(images, return_tensors="pt")
    return inputs["pixel_values"], inputs["image_grid_thw"]


@torch.no_grad()
def test_the_tower_and_its_taps_match_transformers(tmp_path, monkeypatch):
    from transformers.models.qwen3_omni_moe import modeling_qwen3_omni_moe as theirs

    torch.manual_seed(0)
    reference = theirs.Qwen3OmniMoeVisionEncoder(theirs.Qwen3OmniMoeVisionEncoderConfig(**SIZES))
    for parameter in reference.parameters():
        parameter.normal_(0, parameter[0].numel() ** -0.5)
    save_file(reference.state_dict(prefix="visual."), tmp_path / "model.safetensors")
    weights = Weights(Checkpoint(tmp_path), torch.device("cpu"), torch.float32)
    tower = network.VisionTower(CONFIG, PREPROCESSING).load(weights, "visual.", MERGER_NAMES, ())
    monkeypatch.setattr(network, "_PATCHES_AT_ONCE", 200)

    images = [circle("red", size) for size in [(5, 9), (200, 90), (41, 27), (300, 3)]]
    views = [VIEWER.picture(Media("image", encoded(image))).pixels for image in images]
    patches, grids = processed(images)
    # Two unlike frames, as in a video: each fills one half of every patch.
    views.append(np.concatenate([views[2], 255 - views[2]]))
    halves = [processed([frame])[0].view(-1, 3, 2, 16)[:, :, 0] for frame in views[-1]]
    patches = torch.cat([patches, torch.stack(halves, dim=2).flatten(1)])
    expected = reference(patches, torch.cat([grids, grids[2:3]]))

    node = Node("vit", None, [CONFIG.attention()])
    input_builder = InputBuilder(node, weights.device, {}, {}, {"vit_attn": DenseRaggedAttention()})
    inputs = [{"pixels": torch.from_numpy(view)} for view in views]
    batch = input_builder.build(
        [ScheduledRequest(0, 0, 0, [], None, True)] * 5, inputs, [0] * 5, True
    )
    torch.testing.assert_close(
        torch.cat(tower.encode(batch)),
        torch.cat([expected.pooler_output, *expected.deepstack_features], dim=1),
        atol=1e-4,
        rtol=1e-4,
    )


def test_an_odd_frame_is_repeated_to_fill_the_last_view():
    views = VIEWER.video(Media("video", video(30)), 1, 8, lambda frames: (0, 3072 / frames))
    assert [(view.pixels.shape, view.second) for view in views] == [
        ((2, 16, 48, 3), 1.0),
        ((2, 16, 48, 3), 2.5),
    ]
    assert [np.array_equal(*view.pixels) for view in views] == [False, True]


def test_a_sliver_is_refused():
    with pytest.raises(BadRequest, match="over 200 times the other"):
        VIEWER.picture(Media("image", encoded(circle(size=(402, 2)))))


def positions_around(before, offsets, *after):
    block = Timeline.of_block(np.full(offsets.shape[1], 9), UNIT * offsets)
    return Timeline.join([before, block, *after]).place().positions[:3]


def test_rotation_on_three_axes_matches_transformers():
    from transformers.models.qwen3_5 import modeling_qwen3_5 as theirs

    rope = {"rope_theta": 1e3, "partial_rotary_factor": 0.5, "mrope_section": [8, 5, 3]}
    config = theirs.Qwen3_5TextConfig(head_dim=64, rope_parameters=rope | {"rope_type": "default"})
    positions = positions_around([7] * 2, grid(2, 3, [0, 6.5, 13]), [], [7])
    assert positions[:, [1, 2, 7, 19, 20]].T.tolist() == [
        [1, 1, 1],
        [2, 2, 2],
        [2, 3, 4],
        [15, 3, 4],
        [16, 16, 16],
    ]
    offsets = torch.from_numpy(positions)
    _, sin = theirs.Qwen3_5TextRotaryEmbedding(config)(torch.zeros(1), offsets[:, None])
    torch.testing.assert_close(Rotary(64, rope)(offsets).sin, sin[0, :, :16])


def test_page_keys_cover_positions_however_the_calls_were_cut():
    def keys(*calls):
        history = TokenHistory()
        for block in calls:
            if not isinstance(block, int):
                history.place(block.tolist(), int(block.max()) + 1)
            history.tokens += [7] * (block if isinstance(block, int) else block.shape[1])
        return history.block_hashes("", 4)

    whole = positions_around([7] * 5, grid(2, 3), [7] * 5)
    plain, wide, tall = keys(16), keys(5, grid(2, 3), 5), keys(5, grid(3, 2), 5)
    assert keys(whole) == wide
    assert plain[0] == wide[0] == tall[0]
    assert len({plain[1], wide[1], tall[1]}) == 3
