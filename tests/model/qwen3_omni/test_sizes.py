"""The published sizes in every layout, other checkpoints, and half precision."""

import asyncio

import numpy as np
import pytest
import torch

from mstar.deployment import Deployment
from mstar.engine import load_config, parse_config
from mstar.graph import Checkpoint, Media, StartupError
from mstar.model.qwen3_omni.model import Qwen3Omni
from mstar.worker.estimate import estimate_rank
from tests.conftest import ROOT
from tests.model.qwen3_omni.oracle import ask
from tests.support.bfloat16 import assert_as_close, in_bfloat16
from tests.support.engines import DEVICES, engine_for, request_for, wait_until_idle
from tests.support.samples import circle, encoded, recording, tone

OPEN = "tests.toys.open_omni:Open"
SCORED_FRAMES = 6


def test_the_layouts_at_published_sizes(tmp_path):
    Qwen3Omni.write_configs(checkpoint := Checkpoint(tmp_path, True), tiny=False)
    configs = {path.stem: load_config(path) for path in (ROOT / "configs").glob("qwen3omni_*")}
    layouts = {name: Deployment(config, checkpoint) for name, config in configs.items()}
    assert configs["qwen3omni_split"].node_groups == configs["qwen3omni_2gpu"].node_groups
    weights = estimate_rank(layouts["qwen3omni_colocated"], 0, True, torch.bfloat16).weights
    # The Talker's count has the code predictor, and its copy of the Thinker's embeddings.
    billions = {node: round(size / 2e9, 1) for node, size in weights.items()}
    assert billions == {
        "Thinker": 30.5,
        "audio_encoder": 0.6,
        "vision_encoder": 0.5,
        "Talker": 3.6,
        "Code2Wav": 0.2,
    }


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda config: config.update(enable_audio_output=False), "has no Talker"),
        (lambda config: config.pop("code2wav_config"), "codebooks in code2wav_config"),
        (lambda config: config["talker_config"].update(accept_hidden_layer=4), "between two"),
        (lambda config: config["code2wav_config"].update(num_quantizers=3), "not the talker's"),
    ],
)
def test_what_cannot_be_served_stops_the_start(tmp_path, edit, cause):
    Qwen3Omni.write_configs(checkpoint := Checkpoint(tmp_path), tiny=True)
    edit(config := checkpoint.read("config.json", dict))
    checkpoint.write("config.json", config)
    with pytest.raises(StartupError, match=cause):
        Deployment(parse_config({"model": "qwen3_omni"}), checkpoint)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Passing `repetition_penalty`")
@pytest.mark.parametrize("device", DEVICES)
async def test_in_bfloat16_it_errs_no_more_than_transformers(oracle, device, capfd):
    """Rounding may tip a choice, so transformers is made to follow the engine's choices."""
    files = [Media("image", encoded(circle("red"))), Media("audio", recording(tone(1.2)))]
    prompts = [[*files[: n % 3], "Hi" + "!" * n] for n in range(8)]
    options = {"temperature": 0, "talker_temperature": 0, "ignore_eos": True}
    options |= {"max_output_tokens": 3, "talker_max_output_tokens": 12}
    options |= {"talker_repetition_penalty": 1, "outputs": ["text", "audio", "tensor"]}
    requests = [request_for(*parts, **options) for parts in prompts]
    config = {"dtype": "bfloat16", "max_concurrent_requests": 8, "max_batch_tokens": 256}
    async with engine_for(OPEN, oracle.folder, device=device, **config) as engine:
        replies = await asyncio.gather(*(ask(engine, request) for request in requests))
        [worker] = (await wait_until_idle(engine)).workers.values()
    assert "runs eagerly" not in capfd.readouterr().err
    assert (worker.captured_steps > 0.5 * worker.steps) == (device == "cuda")
    rough, codes = in_bfloat16(oracle.model), oracle.model.config.code2wav_config.codebook_size
    regrets, logit_errors, sound_errors = [], [], []
    for request, heard in zip(requests, replies, strict=True):
        assert len(heard.samples) == 12 * 1920 - 555
        shown = (chunk.data for chunk in heard.chunks if chunk.modality == "tensor" and chunk.data)
        frames = torch.tensor([np.frombuffer(data, "<f4").astype(int).tolist() for data in shown])
        scored = frames[:SCORED_FRAMES]
        exact, rounded = (
            oracle.scores_of(model, request.messages, heard.tokens, scored.tolist())
            for model in (oracle.model, rough)
        )
        for step, choice in enumerate([*heard.tokens, *scored.flatten().tolist()]):
            allowed = slice(None if step < len(heard.tokens) else codes)
            regrets.append(exact[step][allowed].max() - exact[step][choice])
            logit_errors.append((rounded[step] - exact[step])[allowed].abs().max())
        exact, rounded = (m.code2wav(frames.T[None]).flatten() for m in (oracle.model, rough))
        sound_errors.append([(x - exact).norm() for x in (torch.tensor(heard.samples), rounded)])
    print(
        f"worst regret {max(regrets):.3f}, worst logit error of the oracle {max(logit_errors):.3f}"
    )
    # A choice can trail the best by the errors of two logits, and a wrong one trails by far more.
    assert max(regrets) <= 2 * max(logit_errors) < 1.5
    assert_as_close(*torch.tensor(sound_errors).T)
