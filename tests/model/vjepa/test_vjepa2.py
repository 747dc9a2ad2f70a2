"""V-JEPA 2 through the engine, against transformers."""

import asyncio
import json

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import VJEPA2Config, VJEPA2Model

from mstar.cli.welcome import welcome
from mstar.errors import BadRequest
from mstar.graph import Checkpoint
from mstar.media import decode_frames
from mstar.model.common.vjepa.config import Normalisation
from mstar.model.vjepa2.model import VJepa2
from mstar.processing.presets import read_preset
from mstar.protocol import Media
from tests.model.vjepa.asking import (
    as_pictures,
    as_video,
    assert_matches,
    frames_of,
    tensors_from,
)
from tests.model.vjepa.reference import clip_pixels, randomised
from tests.support.engines import DEVICES, engine_for, wait_until_idle
from tests.support.http import client_of
from tests.support.samples import circle

MODEL = "vjepa2"
PER_STEP = 16
FRAMES = frames_of(6)


@pytest.fixture(scope="module")
def oracle():
    return randomised(VJEPA2Model(VJEPA2Config(**read_preset(VJepa2, "tiny")["config.json"])))


@pytest.fixture(scope="module", params=DEVICES)
async def engine(request, oracle, tmp_path_factory):
    folder = tmp_path_factory.mktemp("vjepa2")
    oracle.save_pretrained(folder)
    Checkpoint(folder).write("video_preprocessor_config.json", Normalisation())
    async with engine_for(MODEL, folder, device=request.param) as engine:
        yield engine
        await wait_until_idle(engine)


def encode(oracle, frames):
    pixels = clip_pixels(frames, oracle.config.crop_size)[None]
    return oracle(pixels, skip_predictor=True).last_hidden_state[0]


def predict(oracle, latents, context=None, target=None):
    masks = ([torch.tensor([list(mask or range(len(latents)))])] for mask in (context, target))
    return oracle.predictor(latents[None], *masks).last_hidden_state[0]


def roll_out(oracle, latents, horizon):
    length, future = len(latents), range(len(latents), len(latents) + PER_STEP)
    for _ in range(horizon):
        latents = torch.cat([latents, predict(oracle, latents[-length:], target=future)])
    return latents[length:].view(horizon, PER_STEP, -1)


# Per case: the frames, the options, and the reply's tensors from the oracle and the clip's latents.
CASES = {
    "encoder": (FRAMES, {"skip_predictor": True}, lambda _, z: [z]),
    "tall and large": (frames_of(2, 203, 90), {"skip_predictor": True}, lambda _, z: [z]),
    "small": (frames_of(4, 9, 21), {"skip_predictor": True}, lambda _, z: [z]),
    "pooled": (FRAMES, {"skip_predictor": True, "pooling": "mean"}, lambda _, z: [z.mean(0)]),
    "predictor": (frames_of(4), {}, lambda o, z: [predict(o, z)]),
    "masks": (
        FRAMES,
        {"context_mask": [40, 3, 17, 0, 22], "target_mask": [47, 5, 3]},
        lambda o, z: [predict(o, z, [40, 3, 17, 0, 22], [47, 5, 3])],
    ),
    "one mask": (
        FRAMES,
        {"target_mask": list(range(10, 48))},
        lambda o, z: [predict(o, z, range(10), range(10, 48))],
    ),
    "rollout": (frames_of(4), {"rollout_horizon": 3}, lambda o, z: [roll_out(o, z, 3)]),
    "streamed": (
        FRAMES,
        {"rollout_horizon": 4, "stream_rollout": True},
        lambda o, z: list(roll_out(o, z, 4)),
    ),
}


async def check(engine, oracle, frames, options, expect):
    actual = await tensors_from(engine, as_video(frames), **options)
    assert_matches(engine, actual, expect(oracle, encode(oracle, frames)))


@pytest.mark.parametrize("case", CASES)
async def test_it_matches_transformers(engine, oracle, case):
    await check(engine, oracle, *CASES[case])


async def test_long_clips_get_a_step_each(engine, oracle, monkeypatch):
    async def steps():
        return (await engine.stats()).workers[0].steps

    monkeypatch.setattr("mstar.model.vjepa2.model._LONG_CLIP", 2 * PER_STEP)
    before = await steps()
    await asyncio.gather(*(check(engine, oracle, *CASES["masks"]) for _ in range(8)))
    assert await steps() - before == 16


async def test_a_mixed_batch_matches_transformers(engine, oracle):
    # Whether requests meet in a step depends on timing, so this goes on until they have.
    async with asyncio.timeout(120):
        while True:
            await asyncio.gather(*(check(engine, oracle, *c) for c in [*CASES.values()] * 3))
            if min((await engine.stats()).workers[0].largest_batch.values()) > 1:
                break


@pytest.mark.parametrize(
    ("count", "asked", "used"),
    [
        (1, None, [0, 0]),
        (3, None, [0, 1, 2, 2]),
        (16, None, [1, 3, 5, 7, 9, 11, 13, 15]),
        (6, 2, [1, 4]),
        (2, 4, [0, 0, 1, 1]),
    ],
)
async def test_frames_are_sampled_evenly_to_whole_tubelets(engine, oracle, count, asked, used):
    frames, options = frames_of(count), {"skip_predictor": True, "num_frames": asked}
    for files in ([as_video(frames)], as_pictures(frames)):
        [latents] = await tensors_from(engine, *files, **options)
        assert_matches(engine, latents, encode(oracle, frames[used]))


@pytest.mark.parametrize("engine", ["cpu"], indirect=True)
async def test_an_encoded_video_gives_nearly_what_its_full_frames_do(engine, oracle):
    # The other tests run without PyAV.
    from tests.support.videos import video

    pictures = [circle(colour, (160, 120)) for colour in ("red", "green", "blue", "black")]
    media = Media("video", video(pictures, size=(160, 120)))
    [latents] = await tensors_from(engine, media, skip_predictor=True)
    expected = encode(oracle, torch.tensor(decode_frames(media, 4)))
    assert torch.cosine_similarity(latents, expected).min() > 0.99


def test_the_reference_scales_as_pillow_does():
    picture = np.asarray(Image.fromarray(frames_of(1, 90, 203)[0].numpy()).resize((81, 36), 2))
    mean, deviation = map(np.array, (Normalisation().image_mean, Normalisation().image_std))
    scaled = clip_pixels(frames_of(1, 90, 203), 32)[0].permute(1, 2, 0).numpy()
    assert abs((scaled * deviation + mean) * 255 - picture[2:34, 24:56]).max() <= 1


async def test_half_precision_latents_come_over_http_as_a_tensor(engine, oracle):
    options = {"skip_predictor": True, "latent_dtype": "float16"}
    form = {"output_modalities": "tensor", "model_kwargs": json.dumps(options)}
    async with client_of(engine) as http:
        files = [("files", ("clip.npy", as_video(FRAMES).data))]
        line = (await http.post("/generate", data=form, files=files)).json()
    assert (line["modality"], line["metadata"]["dtype"]) == ("tensor", "float16")
    assert (line["metadata"]["shape"], len(line["data"])) == ([48, 48], 48 * 48 * 2 * 4 // 3)
    assert line["metadata"]["usage"]["prompt_tokens"] == 48
    [half] = await tensors_from(engine, as_video(FRAMES), **options)
    [full] = await tensors_from(engine, as_video(FRAMES), skip_predictor=True)
    assert torch.equal(half, full.half())


async def test_the_request_that_start_up_prints_works(engine, tmp_path):
    circle().save(tmp_path / "camera.png")
    async with client_of(engine) as http:
        printed = welcome(VJepa2, MODEL, "standalone", "127.0.0.1", http.base_url.port, False)
        shell = await asyncio.create_subprocess_shell(printed.partition("Try:")[2], cwd=tmp_path)
        await shell.wait()
    assert json.loads((tmp_path / "reply.json").read_text())["metadata"]["shape"] == [PER_STEP, 48]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"num_frames": 3}, "multiple of 2"),
        ({"context_mask": [48]}, "names token 48, and the clip has 48"),
        ({"target_mask": [1, 1]}, "twice"),
        ({"target_mask": []}, "target_mask"),
        ({"context_mask": list(range(48))}, "other mask"),
        ({"skip_predictor": True, "target_mask": [1]}, "target_mask has no effect"),
        ({"rollout_horizon": 2, "context_mask": [1]}, "context_mask has no effect"),
        ({"stream_rollout": True}, "without rollout_horizon"),
        ({"rollout_horizon": 17}, "16 at most"),
    ],
)
async def test_bad_options_are_refused(engine, options, cause):
    with pytest.raises(BadRequest, match=cause):
        await tensors_from(engine, as_video(FRAMES), **options)


async def test_bad_input_is_refused(engine):
    clip, picture = as_video(FRAMES), as_pictures(FRAMES[:1])[0]
    for parts in ([], [clip, clip], [clip, picture]):
        with pytest.raises(BadRequest, match="one video, or else pictures"):
            await tensors_from(engine, *parts)
    with pytest.raises(BadRequest, match="takes no text"):
        await tensors_from(engine, clip, "What happens?")


@pytest.mark.slow
async def test_the_real_weights_match_transformers():
    """The network magnifies a pixel's rounding a hundredfold, and more where a picture is flat."""
    circles = torch.tensor(np.stack([circle(colour) for colour in ("red", "orange")]))
    frames = (0.7 * circles + 0.3 * frames_of(2, 240, 320)).byte()
    masks = {"context_mask": list(range(0, 256, 2)), "target_mask": list(range(1, 64, 2))}
    async with engine_for(MODEL, VJepa2.default_weights) as engine:
        [latents] = await tensors_from(engine, as_video(frames), skip_predictor=True)
        [filled] = await tensors_from(engine, as_video(frames), **masks)
    oracle = VJEPA2Model.from_pretrained(VJepa2.default_weights).requires_grad_(False)
    expected = encode(oracle, frames)
    for actual, wanted in (
        (latents, expected),
        (filled, predict(oracle, expected, *masks.values())),
    ):
        torch.testing.assert_close(actual, wanted, rtol=0, atol=0.05)
        assert (actual - wanted).abs().mean() < 5e-4
