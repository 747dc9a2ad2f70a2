import subprocess
import sys

import numpy as np
import pytest
import torch

from mstar.api.realtime.settings import ServerVad
from mstar.api.realtime.turns import FRAME_MS, TurnDetector, Turns
from mstar.media.sound.voice_activity import FRAME_SAMPLES, SAMPLE_RATE, VoiceActivity
from tests.support.speech import joined, read_clip


def frames_of(samples):
    whole = len(samples) // FRAME_SAMPLES * FRAME_SAMPLES
    return samples[:whole].astype(np.float32).reshape(-1, FRAME_SAMPLES)


def assert_matches_the_makers_model(frames):
    threads = torch.get_num_threads()
    import silero_vad

    # The import changes that.
    torch.set_num_threads(threads)
    reference, ours = silero_vad.load_silero_vad(), VoiceActivity()
    expected = [reference(torch.from_numpy(frame), SAMPLE_RATE).item() for frame in frames]
    found = np.concatenate([ours.hear(piece) for piece in np.split(frames, [1, 3, 40])])
    np.testing.assert_allclose(found, expected, atol=2e-5)
    return found


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_made_up_sound_gets_the_makers_probabilities():
    time = np.arange(2 * SAMPLE_RATE) / SAMPLE_RATE
    phase = 2 * np.pi * np.cumsum(120 + 40 * np.sin(5 * time)) / SAMPLE_RATE
    hum = sum(np.sin(n * phase) / n for n in range(1, 25)) * np.sin(9 * time) ** 2 / 4
    noise = np.random.default_rng(0).normal(0, 0.05, SAMPLE_RATE)
    found = assert_matches_the_makers_model(frames_of(np.concatenate([hum, noise, 0 * noise])))
    assert np.ptp(found) > 0.1


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_speech_gets_the_makers_probabilities(clips):
    found = assert_matches_the_makers_model(frames_of(joined(clips, 10, longest_pause=2)[0]))
    assert (found.min() < 0.05, found.max() > 0.95) == (True, True)


def test_the_detector_loads_no_torch():
    code = "import mstar.server.routes.realtime; from mstar.api.realtime.turns import *; "
    code += "TurnDetector(0); import sys; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("runs", "edges"),
    [
        # Each run is a probability and a count of frames. The edges are in frames too.
        ([(0, 5), (1, 2), (0, 20)], []),
        ([(0.4, 20)], []),
        ([(0, 5), (1, 3), (0, 20)], [3, 12]),
        ([(1, 3), (0, 3), (1, 1), (0, 4)], [0, 11]),
        ([(1, 3), (0.4, 20), (0, 4)], [0, 27]),
        ([(1, 3), (0, 4), (1, 3)], [0, 7, 7]),
        ([(1, 100), (0, 2), (1, 600), (0, 2)], [0, 704]),
    ],
    ids=["click", "murmur", "word", "short pause", "trailing off", "no overlap", "long turn"],
)
def test_turns_follow_the_probabilities(runs, edges):
    turns, rule = Turns(0), ServerVad(prefix_padding_ms=2 * FRAME_MS, silence_duration_ms=100)
    found = [turns.step(probability, rule) for probability, n in runs for _ in range(n)]
    assert [edge.at_ms / FRAME_MS for edge in found if edge] == edges


def test_a_faint_speaker_gets_the_turns_of_a_loud_one(clips):
    speech, pause = read_clip(clips[2][0])[0], np.zeros(16_000)
    noise = np.random.default_rng(0).normal(0, 1, 5 * 16_000)

    def edges(gain):
        samples = np.concatenate([noise, pause, speech * gain * 2**15, pause]).round()
        found = TurnDetector(0).hear(16_000, samples.astype(np.int16), ServerVad())
        return [edge.at_ms for edge in found]

    assert len(loud := edges(1)) == 2
    assert edges(10 ** (-55 / 20)) == pytest.approx(loud, abs=300)
