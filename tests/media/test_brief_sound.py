import numpy as np
import pytest

from mstar.media import SoundFrames, decode_audio
from mstar.media.raw import sound_file
from mstar.media.sound.live import brief_rate, pcm_file
from mstar.protocol import Media

SAMPLES = np.linspace(-32768, 32767, 1280).astype(np.int16)
FILE = sound_file(SAMPLES, 16_000)


def test_a_moment_of_plain_samples_is_written_and_read_as_libsndfile_would():
    assert pcm_file(SAMPLES.tobytes(), 16_000) == FILE
    piece = Media("audio", FILE)
    assert brief_rate(piece) == 16_000
    [frame] = SoundFrames(16_000, 1280).read(piece)
    np.testing.assert_array_equal(frame, decode_audio(piece, 16_000, 1))


@pytest.mark.parametrize(
    "file",
    [
        FILE[:-2],
        FILE[:44],
        sound_file(np.tile(SAMPLES, 4), 16_000),
        sound_file(SAMPLES[:100], 1_000),
        sound_file(SAMPLES.astype(np.float32), 16_000),
        sound_file(SAMPLES.reshape(-1, 2), 16_000),
    ],
    ids=["cut", "empty", "long", "slow", "float", "stereo"],
)
def test_all_else_goes_to_the_decoder(file):
    assert brief_rate(Media("audio", file)) is None
