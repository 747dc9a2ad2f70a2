"""Adapters on the nodes of speech, vision and action models, against their merged models."""

import asyncio
import copy

import numpy as np
import pytest
import torch

from mstar.errors import RequestError
from mstar.graph import Checkpoint
from mstar.model.smolvlm.model import SmolVLM
from mstar.protocol import Media
from tests.model import test_orpheus, test_qwen3_tts, test_whisper
from tests.model.pi05 import oracle as pi05
from tests.support.adapters import PROJECTIONS, write_adapter
from tests.support.checkpoints import WHISPER
from tests.support.engines import engine_for, reply_to, request_for, wait_until_idle
from tests.support.graphs import stand_in_for_cuda_graphs
from tests.support.qwen3_tts import Reference, modules
from tests.support.robots import act, scene
from tests.support.samples import circle, encoded
from tests.support.speech import read_clip

RANKS = pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])


def adapt(model, folder, kinds, **shared):
    """The adapters' folders, and their merged models with the base under None."""
    models = {
        name: write_adapter(model, folder / name, seed, target_modules=targets, **shared)
        for seed, (name, targets) in enumerate(kinds.items())
    }
    return {name: str(folder / name) for name in kinds}, {None: model} | models


def split(nodes, ranks, others=""):
    groups = [{"node_names": nodes.split(), "ranks": list(range(ranks)), "tp_size": ranks}]
    return groups + [{"node_names": [name], "ranks": [0]} for name in others.split()]


def with_part(oracle, **parts):
    changed = copy.copy(oracle)
    vars(changed).update(parts)
    return changed


async def largest_batches(engine):
    return (await wait_until_idle(engine)).workers[0].largest_batch


@pytest.mark.slow
async def test_the_real_whisper_on_two_ranks(tmp_path, clips):
    from transformers import WhisperForConditionalGeneration

    base = WhisperForConditionalGeneration.from_pretrained(WHISPER, dtype=torch.float32)
    kinds = {"all": "all-linear", "usual": ["q_proj", "v_proj"]}
    kinds["cross"] = r".*encoder_attn\.[kv]_proj"
    folders, models = adapt(base.requires_grad_(False), tmp_path, kinds, strength=0.15)
    samples, groups = read_clip(clips[0][0])[0], split("audio_encoder decoder", 2)
    options = {"language": "en", "max_output_tokens": 6, "logprobs": 0}
    async with engine_for("whisper", WHISPER, lora_modules=folders, node_groups=groups) as engine:
        sound = test_whisper.audio(samples)
        replies = await asyncio.gather(
            *(reply_to(engine, sound, adapter=name, **options) for name in models)
        )
        assert (await largest_batches(engine))["decoder"] == 4
    features, opening = test_whisper.features_of(samples), [50258, 50259, 50359, 50363]
    for model, reply in zip(models.values(), replies, strict=True):
        ids = torch.tensor([opening + reply.token_ids[:-1]])
        logprobs = model(features, decoder_input_ids=ids).logits[0, 3:].log_softmax(1)
        expected = logprobs[range(6), reply.token_ids].tolist()
        assert [entry.chosen for entry in reply.logprobs] == pytest.approx(expected, abs=1e-3)
    assert len({round(reply.logprobs[0].chosen, 2) for reply in replies}) == 4


@pytest.fixture(scope="module")
def orpheus(tmp_path_factory):
    oracle = test_orpheus.Oracle(tmp_path_factory.mktemp("orpheus"))
    kinds = {"a": PROJECTIONS, "b": ["q_proj", "v_proj"], "c": ["down_proj"]}
    folders, models = adapt(oracle._llm, tmp_path_factory.mktemp("voices"), kinds)
    tokens = {
        name: with_part(oracle, _llm=model).tokens("Hi.", limit=14, endless=True)
        for name, model in models.items()
    }
    assert len(set(map(tuple, tokens.values()))) == 4
    return oracle.folder, folders, {name: oracle.audio(own) for name, own in tokens.items()}


@RANKS
async def test_orpheus_voices(orpheus, ranks):
    weights, folders, expected = orpheus
    groups, options = split("LLM", ranks, "snac_decoder"), {"max_output_tokens": 14}
    async with engine_for("orpheus", weights, lora_modules=folders, node_groups=groups) as engine:
        spoken = await asyncio.gather(
            *(
                test_orpheus.speak(engine, "Hi.", adapter=n, ignore_eos=True, **options)
                for n in expected
            )
        )
        assert (await largest_batches(engine))["LLM"] == 4
    for (samples, _), audio in zip(spoken, expected.values(), strict=True):
        test_orpheus.assert_same(samples, audio)


@pytest.fixture(scope="module")
def qwen3_tts(tmp_path_factory):
    reference, folder = Reference(tmp_path_factory.mktemp("tts")), tmp_path_factory.mktemp("voices")
    kinds = {"a": [*PROJECTIONS, "linear_fc1", "codec_head", "text_embedding"]}
    kinds["b"] = r".*code_predictor\.(lm_head\.\d+|.*_proj|small_to_mtp_projection)"
    folders, models = adapt(modules(talker=reference.talker), folder, kinds)
    talkers = {name: model.talker for name, model in models.items()}
    # This one is made for the talker alone, so its names lack that level.
    talkers["c"] = write_adapter(reference.talker, folder / "c", target_modules=["q_proj"])
    text, _, tags = test_qwen3_tts.CASES[0]

    def choose(frame, codebook, scores):
        return test_qwen3_tts.END if frame == 3 else int(scores.argmax())

    frames = {
        n: with_part(reference, talker=t).talk(text, tags, choose) for n, t in talkers.items()
    }
    assert len({str(own) for own in frames.values()}) == 4
    return reference.folder, folders | {"c": str(folder / "c")}, text, frames


@RANKS
async def test_qwen3_tts_voices(qwen3_tts, ranks):
    weights, folders, text, expected = qwen3_tts
    config = test_qwen3_tts.SMALL | {"node_groups": split("Talker", ranks, "Codec")}
    options = test_qwen3_tts.GREEDY | {"max_output_tokens": 3}
    async with engine_for(test_qwen3_tts.OPEN, weights, lora_modules=folders, **config) as engine:
        said = await asyncio.gather(
            *(test_qwen3_tts.say(engine, text, adapter=name, **options) for name in expected)
        )
        assert (await largest_batches(engine))["Talker"] == 4
    assert [own.frames for own in said] == list(expected.values())


async def test_a_vision_tower_and_its_connector_on_another_rank(tmp_path):
    from transformers import AutoConfig, AutoModelForImageTextToText

    SmolVLM.write_configs(Checkpoint(weights := tmp_path / "base"), tiny=True)
    torch.manual_seed(0)
    base = AutoModelForImageTextToText.from_config(AutoConfig.from_pretrained(weights))
    for weight in base.requires_grad_(False).eval().parameters():
        weight.normal_(weight.ndim == 1, weight[0].numel() ** -0.5 if weight.ndim > 1 else 0.2)
    base.save_pretrained(weights)
    kinds = {"all": "all-linear", "tower": ["fc1", "out_proj"], "connector": ["proj"]}
    folders, models = adapt(base, tmp_path, kinds)
    picture = circle(size=(64, 64))
    parts = Media("image", encoded(picture)), "What is this?"
    layout, options = ["LLM", "vit_encoder"], {"max_output_tokens": 1, "logprobs": 0}
    async with engine_for("smolvlm", weights, layout, lora_modules=folders) as engine:
        ids = engine.model.prepare(request_for(*parts), engine.model.options_type()).ids
        # The second round comes from the prefix cache, which the picture's adapter is part of.
        rounds = [
            await asyncio.gather(*(reply_to(engine, *parts, adapter=n, **options) for n in models))
            for _ in range(2)
        ]
        assert (await engine.stats()).workers[0].counters["prefix_hit_tokens"] > 0
    pixels = torch.tensor(np.array(picture)).permute(2, 0, 1)[None, None] / 127.5 - 1
    inputs = {"input_ids": torch.tensor([ids]), "pixel_values": pixels}
    best = [float(m(**inputs).logits[0, -1].log_softmax(0).max()) for m in models.values()]
    assert len({round(value, 2) for value in best}) == 4
    for replies in rounds:
        assert [reply.logprobs[0].chosen for reply in replies] == pytest.approx(best, abs=1e-3)


async def test_pi05_in_the_graphs_of_its_tensor_walks(tmp_path, monkeypatch):
    stand_in_for_cuda_graphs(monkeypatch.setattr)
    oracle = pi05.Oracle(tmp_path / "base")
    kinds = {"expert": r".*dit\..*[qv]_proj|.*action_(in|out)_proj", "all": [*PROJECTIONS, "fc2"]}
    kinds["time"] = ["time_mlp_in"]
    folders, models = adapt(oracle.model, tmp_path, kinds)
    of_time, _ = folders.pop("time"), models.pop("time")
    seen = scene(0, cameras=1, horizon=4)
    config = {"allow_runtime_lora": True, "max_loras": 2, "model_kwargs": {"action_horizon": 4}}
    async with engine_for("pi05", oracle.folder, lora_modules=folders, **config) as engine:
        actions = await asyncio.gather(*(act(engine, seen, adapter=name) for name in models))
        actions.append(await act(engine, seen, adapter="all"))
        stats = (await engine.stats()).workers[0]
        assert (stats.largest_batch["LLM"], stats.captured_steps) == (3, stats.steps)
        # Those layers are replaced by a table as they load.
        with pytest.raises(RequestError, match="time_mlp_in"):
            await engine.load_adapter("time", of_time)
    inputs = seen.task, seen.cameras, seen.state, seen.noise
    expected = [with_part(oracle, model=model).actions(*inputs) for model in models.values()]
    np.testing.assert_allclose(actions, [*expected, expected[-1]], atol=1e-4)
    assert min(abs(own - expected[0]).mean() for own in expected[1:]) > 0.01
