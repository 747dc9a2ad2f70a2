import numpy as np
import pytest
import torch

from mstar.layers.mel import LogMel
from tests.support.engines import DEVICES
from tests.support.samples import tone

pytestmark = pytest.mark.parametrize("device", DEVICES)


def noisy(samples):
    noise = np.random.default_rng(samples).normal(0, 0.05, samples)
    return (tone(samples / 16_000) + noise).astype(np.float32)


@pytest.mark.parametrize("bins", [80, 128])
def test_windows_match_whisper_in_transformers(bins, device):
    from transformers import WhisperFeatureExtractor

    clips = [noisy(32_000), np.zeros(100, np.float32), noisy(480_000)]
    expected = WhisperFeatureExtractor(bins)(clips, sampling_rate=16_000).input_features
    with torch.device(device):
        actual = LogMel(bins).of_windows([torch.tensor(clip) for clip in clips], 480_000)
    np.testing.assert_allclose(actual.cpu(), expected, atol=1e-3)


def test_clips_of_mixed_lengths_match_each_one_alone(device):
    from transformers import Qwen3ASRFeatureExtractor

    # The last has a click in the samples left over after its last frame, which must set no peak.
    clips = [noisy(8_000), noisy(32_159), noisy(16_001) / 1000, noisy(9_759) / 1e5]
    clips[-1][-1] = 1
    with torch.device(device):
        actual = LogMel(128).of_clips([torch.tensor(clip) for clip in clips], 200).cpu()
    for clip, row in zip(clips, actual, strict=True):
        [alone] = Qwen3ASRFeatureExtractor()(
            clip, sampling_rate=16_000, padding=True
        ).input_features
        np.testing.assert_allclose(row[:, : alone.shape[1]], alone, atol=1e-3)
        assert not row[:, alone.shape[1] :].any()
