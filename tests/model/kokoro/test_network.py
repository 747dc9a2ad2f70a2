import shutil

import numpy as np
import pytest
import torch

from mstar.errors import StartupError
from mstar.graph import Checkpoint, Window
from mstar.layers import Weights
from mstar.model.kokoro import decoder, encoder
from mstar.model.kokoro.config import WEIGHTS_FILE
from mstar.model.kokoro.model import Kokoro
from mstar.model.kokoro.packing import Packing
from mstar.model.kokoro.spectra import normal_noise
from tests.model.kokoro.checkpoints import write_tiny

CPU, META = torch.device("cpu"), torch.device("meta")


def build(checkpoint, node, dtype=torch.float32, device=CPU):
    weights = Weights(checkpoint, device, dtype)
    with weights.as_default():
        return Kokoro(checkpoint, None).nodes[node].build(weights).requires_grad_(False)


@pytest.fixture
def tiny(tmp_path):
    write_tiny(tmp_path)
    return Checkpoint(tmp_path)


def made_up_sentences(*lengths):
    draws = torch.Generator().manual_seed(0)
    return [
        decoder.Sentence(
            torch.randn(length, 40, generator=draws),
            np.arange(length) % 3 + 1,
            torch.randn(16, generator=draws),
            noise_key=length,
        )
        for length in lengths
    ]


def difference(actual, expected):
    return float((actual - expected).norm() / expected.norm())


def test_a_sentence_sounds_the_same_wherever_it_lies_in_a_batch(tiny):
    network, sentences = build(tiny, "decoder"), made_up_sentences(3, 30, 4, 11, 3, 17)
    alone = [network([sentence])[0] for sentence in sentences]
    assert [len(audio) for audio in alone] == [600 * s.frames.sum() for s in sentences]
    for order in (slice(None), slice(None, None, -1)):
        assert max(map(difference, network(sentences[order]), alone[order])) < 0.005


def test_nothing_of_a_sentence_reaches_its_neighbours(tiny):
    """The shapes stay the same, and with them the rounding."""
    network, (before, own, after) = build(tiny, "decoder"), made_up_sentences(5, 3, 4)
    others = [s._replace(features=-s.features, styles=-s.styles) for s in (before, after)]
    first, second = network([before, own, after]), network([others[0], own, others[1]])
    assert difference(first[1], second[1]) < 1e-5 < difference(first[0], second[0])


def test_a_large_step_is_split_into_passes():
    groups = decoder._passes(made_up_sentences(6_000, 2_000, 2_000, 1_000, 3))
    assert [[len(s.frames) for s in group] for group in groups] == [[6000], [2000] * 2, [1000, 3]]


def test_packing_wastes_little_and_repeats_its_sizes():
    draws = np.random.default_rng(0)
    batches = [draws.integers(40, 600, 32).tolist() for _ in range(100)]
    sizes = [Packing(lengths, 2, CPU).size for lengths in batches]
    assert sum(sizes) < 1.07 * np.sum(batches)
    assert len(set(sizes)) < 10


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_stays_close(tiny, dtype):
    sentences = made_up_sentences(5, 9)
    exact, rough = build(tiny, "decoder")(sentences), build(tiny, "decoder", dtype)(sentences)
    assert max(map(difference, rough, exact)) < 0.2
    assert {p.dtype for p in build(tiny, "text_encoder", dtype).parameters()} == {torch.float32}


def test_the_noise_is_white_and_normal():
    first, second = normal_noise(torch.tensor([[1], [2]]), torch.arange(200_000))
    moments = [first.mean(), first.var(), (first**4).mean() / 3]
    products = [(first * second).mean(), (first[1:] * first[:-1]).mean()]
    assert [*moments, *products] == pytest.approx([0, 1, 1, 0, 0], abs=0.02)


def test_random_weights_have_the_published_size(tmp_path):
    Kokoro.write_configs(checkpoint := Checkpoint(tmp_path, random=True), tiny=False)
    nodes = [build(checkpoint, n, device=META) for n in ("text_encoder", "decoder")]
    assert round(sum(p.numel() for node in nodes for p in node.parameters()) / 1e6) == 81


def test_no_step_reads_a_value_from_the_device(tiny, monkeypatch):
    """Any such read raises on the meta device, whose tensors have none."""
    for module in (encoder, decoder):
        monkeypatch.setattr(module, "to_device", torch.Tensor.to)
        monkeypatch.setattr(module, "to_host", lambda x: torch.ones(x.shape, dtype=x.dtype))

    class Rows(dict):
        device, steps = META, (0, 0)

    text = Rows(sentences=[[[5, 6, 7]], [[8]]], speed=[1.0, 2.0], blend=[[1.0, 0, 0, 0]] * 2)
    items = build(tiny, "text_encoder", device=META).encode(text).items
    encoded = Rows(feed=[Window([item], 1, True) for item in items], seed=[1, 2])
    audio = build(tiny, "decoder", torch.bfloat16, META).synthesize(encoded)
    assert list(map(len, audio)) == [5 * 600, 3 * 600]


def test_a_broken_checkpoint_is_refused(tiny):
    voice = tiny.folder / "voices" / "ef_dora.pt"
    for spoil, message in [
        ((tiny.folder / WEIGHTS_FILE).unlink, f"must have one file {WEIGHTS_FILE}"),
        (lambda: torch.save(torch.full((510, 1, 16), torch.nan), voice), "holds NaN"),
        (lambda: torch.save(torch.ones(16), voice), r"ef_dora.pt has shape \[16\]"),
        (lambda: torch.save({}, voice), "not a single tensor"),
        (lambda: shutil.rmtree(voice.parent), "cannot read .*voices/"),
        (lambda: tiny.write("config.json", {"vocab": {"a": 178}}), "outside n_token"),
    ]:
        spoil()
        with pytest.raises(StartupError, match=message):
            build(tiny, "text_encoder")


@pytest.mark.parametrize("node", ["text_encoder", "decoder"])
def test_float32_is_not_left_to_tf32(tiny, monkeypatch, node):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    build(tiny, node)
    assert not torch.backends.cudnn.allow_tf32
