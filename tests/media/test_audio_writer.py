import gc
import io
import wave

import av
import numpy as np
import pytest
import soundfile

from mstar.media import decode_audio
from mstar.media.sound.writer import MEDIA_TYPES, AudioWriter
from mstar.protocol import Media

RATE = 24_000
FILES = [kind for kind in MEDIA_TYPES if kind != "pcm"]


def sweep(rate=RATE, seconds=2):
    times = np.arange(seconds * rate) / rate
    return 0.5 * np.sin(2 * np.pi * (200 + 100 * times) * times)


def parts_of(samples, kind, rate=RATE, speed=1, streamed=True, step=2048):
    writer, pcm = AudioWriter(kind, rate, speed, streamed), (samples * 32767).astype("<i2")
    parts = [writer.write(pcm[at : at + step].tobytes()) for at in range(0, len(pcm), step)]
    return [*parts, writer.finish()]


def heard(parts):
    return decode_audio(Media("audio", b"".join(parts)), RATE, 60)


@pytest.mark.parametrize("rate", [RATE, 22_050])
@pytest.mark.parametrize("streamed", [True, False])
@pytest.mark.parametrize("kind", FILES)
def test_every_file_is_accepted_as_input_with_its_head_and_tail(kind, streamed, rate):
    samples, expected = heard(parts_of(sweep(rate), kind, rate, streamed=streamed)), sweep()
    # Some lossy formats put silence around the sound.
    assert -1 <= len(samples) - len(expected) < 0.12 * RATE
    delay = np.correlate(np.append(samples, 0), expected).argmax()
    error = samples[delay : delay + len(expected) - 1] - expected[:-1]
    assert max(part.std() for part in (error, error[:1000], error[-1000:])) < 0.3 * expected.std()


@pytest.mark.parametrize("kind", MEDIA_TYPES)
def test_a_streamed_file_keeps_up_with_its_samples(kind):
    sizes = [len(part) for part in parts_of(sweep(), kind)]
    assert sum(sizes[2:6]) > 0
    assert sizes[-1] < 0.15 * sum(sizes)


@pytest.mark.parametrize("kind", ["wav", "flac", "mp3", "opus"])
def test_a_whole_file_states_its_length(kind):
    *early, file = parts_of(sweep(), kind, streamed=False)
    assert not any(early)
    assert soundfile.info(io.BytesIO(file)).duration == pytest.approx(2, abs=1e-3)


def test_a_wav_has_one_header():
    whole, streamed = (b"".join(parts_of(sweep(), "wav", streamed=s)) for s in (False, True))
    with wave.open(io.BytesIO(whole)) as file:
        assert file.getparams()[:4] == (1, 2, RATE, 2 * RATE)
    assert int.from_bytes(whole[4:8], "little") == len(whole) - 8
    assert streamed[4:8] == streamed[40:44] == b"\xff" * 4
    assert streamed[44:] == whole[44:] == b"".join(parts_of(sweep(), "pcm"))


def test_pcm_is_always_at_24_khz():
    samples = np.frombuffer(b"".join(parts_of(sweep(16_000), "pcm", 16_000)), "<i2") / 32767
    np.testing.assert_allclose(samples[100:-100], sweep()[100:-100], atol=1e-3)


@pytest.mark.parametrize("speed", [0.25, 0.7, 1.5, 4])
def test_speed_keeps_the_pitch_and_the_tail(speed):
    times = np.arange(2 * RATE) / RATE
    notes = 0.5 * np.sin(2 * np.pi * np.where(times < 1.8, 440, 880) * times)
    parts = parts_of(notes, "pcm", speed=speed)
    samples = np.frombuffer(b"".join(parts), "<i2")
    assert len(samples) == round(len(notes) / speed)
    for part, pitch in ((samples[: len(samples) // 2], 440), (samples[-len(samples) // 16 :], 880)):
        assert np.abs(np.fft.rfft(part, RATE)).argmax() == pytest.approx(pitch, abs=8)
    assert b"".join(parts_of(notes, "pcm", speed=speed, step=777)) == b"".join(parts)


def test_an_abandoned_writer_is_freed_without_the_collector():
    gc.collect()
    gc.disable()
    try:
        AudioWriter("flac", RATE, 1, True).write(bytes(RATE))
        assert av.container.OutputContainer not in set(map(type, gc.get_objects()))
    finally:
        gc.enable()


@pytest.mark.parametrize("speed", [1, 2])
@pytest.mark.parametrize("streamed", [True, False])
def test_no_sound_still_makes_a_file(streamed, speed):
    files = {kind: parts_of(np.empty(0), kind, RATE, speed, streamed) for kind in MEDIA_TYPES}
    assert (files.pop("pcm"), len(*files.pop("wav"))) == ([b""], 44)
    for parts in files.values():
        assert np.abs(heard(parts)).max() < 1e-3
