import numpy as np
import pytest
import torch
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from mstar.graph import Sampling
from mstar.sampling.sampler import Sampler

CPU = torch.device("cpu")
LOGITS = 2 * torch.randn(1, 40, generator=torch.Generator().manual_seed(0))


def sample(sampler, logits, slots, positions):
    return sampler.sample(logits, torch.from_numpy(sampler.describe(slots, positions)))[0]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 2.5, "top_k": 7},
        {"top_p": 0.8},
        {"min_p": 0.05},
        {"temperature": 1.7, "top_k": 12, "top_p": 0.7, "min_p": 0.1, "repetition_penalty": 1.5},
    ],
    ids=str,
)
def test_samples_follow_the_distribution_that_transformers_gives(settings):
    sampling, count = Sampling(**{"temperature": 1.0} | settings), 40_000
    prompt = LOGITS.topk(2).indices
    scores = LOGITS.clone()
    for processor in (
        RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty),
        TemperatureLogitsWarper(sampling.temperature),
        TopKLogitsWarper(sampling.top_k or 40),
        TopPLogitsWarper(sampling.top_p),
        MinPLogitsWarper(sampling.min_p),
    ):
        scores = processor(prompt, scores)
    expected = scores.softmax(1)[0]

    sampler = Sampler(40, 1, {}, CPU)
    sampler.start(0, sampling, 123, prompt[0].tolist(), [])
    tokens = sample(sampler, LOGITS.expand(count, -1), [0] * count, list(range(count)))
    shares = tokens.bincount(minlength=40) / count
    assert not shares[expected == 0].any()
    assert ((shares - expected).abs() <= 5 * (expected / count).sqrt() + 1 / count).all()


def test_a_sample_depends_on_its_seed_and_position_alone():
    sampler, flat = Sampler(40, 4, {}, CPU), torch.zeros(20, 40)
    for slot, seed in enumerate((5, 6, 5)):
        sampler.start(slot, Sampling(temperature=1.0), seed, [], [])
    first, other, again = (
        sample(sampler, flat, [slot] * 20, range(20)).tolist() for slot in range(3)
    )
    assert first == again != other
    assert sample(sampler, flat[:2], [1, 0], [3, 7]).tolist() == [other[3], first[7]]


def test_presence_and_frequency_count_generated_tokens_only():
    sampler, logits = Sampler(3, 2, {}, CPU), torch.tensor([[3.0, 2.2, 0.0]] * 2)
    sampler.start(0, Sampling(frequency_penalty=0.5), 0, [1, 1, 1], [])
    sampler.start(1, Sampling(presence_penalty=1.0), 0, [1], [0])
    steps = np.array([sample(sampler, logits, [0, 1], [0, 0]).tolist() for _ in range(5)])
    assert steps.T.tolist() == [[0, 0, 1, 0, 1], [1, 0, 0, 0, 0]]


def test_masks_ban_tokens():
    sampler = Sampler(3, 1, {"last": [0, 1]}, CPU)
    sampler.start(0, Sampling(mask="last"), 0, [], [])
    assert sample(sampler, torch.tensor([[9, 9, -torch.inf]]), [0], [0]).tolist() == [2]


@pytest.mark.parametrize("broken", [torch.nan, torch.inf])
def test_a_row_with_a_non_finite_logit_is_flagged(broken):
    sampler = Sampler(3, 3, {}, CPU)
    for slot, temperature in enumerate((0.0, 1.0, 0.0)):
        sampler.start(slot, Sampling(temperature=temperature), 0, [], [])
    logits = torch.tensor([[9, 1, broken], [broken, 1, 2], [-torch.inf, 1, 2]])
    tokens, is_finite = sampler.sample(
        logits, torch.from_numpy(sampler.describe([0, 1, 2], [0] * 3))
    )
    assert (is_finite.tolist(), tokens[2], set(tokens.tolist()) <= {0, 1, 2}) == (
        [0, 0, 1],
        2,
        True,
    )
