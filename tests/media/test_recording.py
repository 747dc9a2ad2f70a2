import io
import itertools
import tracemalloc

import av
import numpy as np
import pytest

from mstar.api.openai.transcription import srt, vtt
from mstar.errors import BadRequest
from mstar.media import decode_audio
from mstar.media.raw import sound_file
from mstar.media.recording import Clip, Recording, ready_clip
from mstar.protocol import Media
from tests.support.samples import recording, tone

SECONDS = 25


def phrases(rate):
    """A tone with a pause of 0.4 s around every seventh second."""
    time = np.arange(SECONDS * rate) / rate
    return (tone(SECONDS, rate) * (np.abs((time + 3.5) % 7 - 3.5) > 0.2)).astype(np.float32)


def in_container(kind, codec, rate, layout, video=False, **options):
    file, channels = io.BytesIO(), av.AudioLayout(layout).nb_channels
    with av.open(file, "w", kind, options) as container:
        picture = container.add_stream("mpeg4", 1, width=16, height=16) if video else None
        stream = container.add_stream(codec, rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(np.tile(phrases(rate), (channels, 1)), "fltp", layout)
        frame.sample_rate = rate
        if picture:
            container.mux(picture.encode(av.VideoFrame(16, 16)) + picture.encode(None))
        container.mux(stream.encode(frame) + stream.encode(None))
    return file.getvalue()


def wav_claiming(size):
    wav, claim = recording(phrases(24_000), 24_000), size.to_bytes(4, "little")
    return wav[:4] + claim + wav[8:40] + claim + wav[44:]


FILES = {
    "wav 6 channels": lambda: recording(np.tile(phrases(11_025), (6, 1)).T, 11_025),
    "wav 96 kHz": lambda: recording(phrases(96_000), 96_000, subtype="PCM_24"),
    "wav mu-law": lambda: recording(phrases(8000), 8000, subtype="ULAW"),
    "wav open-ended": lambda: wav_claiming(0xFFFFFFFF),
    "wav open-ended, signed": lambda: wav_claiming(0x7FFFFFFF),
    "wav of size zero": lambda: wav_claiming(0),
    "flac": lambda: recording(phrases(22_050), 22_050, "FLAC"),
    "mp3": lambda: in_container("mp3", "libmp3lame", 22_050, "stereo"),
    "ogg opus": lambda: in_container("ogg", "libopus", 24_000, "mono"),
    "m4a": lambda: in_container("ipod", "aac", 16_000, "stereo"),
    "mp4 with video": lambda: in_container("mp4", "aac", 24_000, "mono", video=True),
    "mp4 in fragments": lambda: in_container("mp4", "aac", 32_000, "mono", movflags="empty_moov"),
    "webm from a live recorder": lambda: in_container("webm", "libopus", 48_000, "mono", live="1"),
}


async def windows_of(data, window=10, limit=100):
    found = Recording(Media("audio", data), 16_000, window, limit)
    return found, [clip async for clip in found.windows()]


@pytest.mark.parametrize("kind", FILES)
async def test_windows_are_cut_in_pauses_and_join_to_the_whole(kind):
    data = FILES[kind]()
    found, clips = await windows_of(data)
    assert found.duration == pytest.approx(SECONDS, abs=0.15)
    assert [clip.start for clip in clips] == pytest.approx([0, 7, 14, 21], abs=0.2)
    assert all(a.end == pytest.approx(b.start) for a, b in itertools.pairwise(clips))
    whole = decode_audio(Media("audio", data), 16_000, 100)
    np.testing.assert_array_equal(np.concatenate([clip.samples for clip in clips]), whole)
    assert np.abs(np.fft.rfft(clips[1].samples[16_000:32_000])).argmax() == 440


def test_samples_that_would_overflow_are_refused():
    with pytest.raises(BadRequest, match="far too large"):
        decode_audio(Media("audio", recording(tone() * 1e30, subtype="FLOAT")), 16_000, 30)


async def test_mp3_files_joined_end_to_end_are_heard_to_the_end():
    found, _ = await windows_of(FILES["mp3"]() * 2)
    assert found.duration == pytest.approx(2 * SECONDS, abs=0.3)


@pytest.mark.parametrize(("seconds", "count"), [(0.001, 1), (10.05, 1), (10.3, 2), (20.1, 3)])
async def test_no_window_is_too_long_or_a_scrap(seconds, count):
    found, clips = await windows_of(recording(np.zeros(round(seconds * 16_000))))
    assert (len(clips), found.is_long) == (count, count > 1)
    assert all(min(seconds, 2) - 1e-6 <= clip.seconds <= 10 for clip in clips)


@pytest.mark.slow
async def test_two_hours_take_the_memory_of_a_few_windows():
    data = recording(np.zeros(7200 * 8000, np.int16), 8000, "FLAC")
    with pytest.raises(BadRequest, match="longer than the limit of 60 s"):
        Recording(Media("audio", data), 16_000, 30, 60)
    tracemalloc.start()
    try:
        found = Recording(Media("audio", data), 16_000, 30, 7200)
        ends = [clip.end async for clip in found.windows()]
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (ends[-1], peak < 40 << 20) == (pytest.approx(7200), True)


def test_text_cannot_break_a_subtitle_file():
    segments = [{"start": 59.9996, "end": 36_061.5, "text": " a --> <b>\n\nc & d"}]
    assert srt(segments) == "1\n00:01:00,000 --> 10:01:01,500\na → <b> c & d\n\n"
    assert vtt(segments).endswith("10:01:01.500\na --&gt; &lt;b&gt; c &amp; d\n\n")


def test_a_title_that_is_not_utf8_does_not_spoil_an_mp3():
    tag = (b"TAG" + "Café".encode("latin-1")).ljust(128, b"\0")
    samples = decode_audio(Media("audio", FILES["mp3"]() + tag), 16_000, 100)
    assert len(samples) / 16_000 == pytest.approx(SECONDS, abs=0.15)


@pytest.mark.parametrize("loud", [slice(0), slice(700, 900), slice(None)], ids=str)
async def test_plain_samples_stay_as_they_are_and_are_heard_alike(loud):
    stored = np.full(32_000, 40, np.int16)
    stored[loud] = (tone(2) * 9000)[loud]
    media = Media("audio", sound_file(stored, 16_000))
    [clip] = [clip async for clip in Recording(media, 16_000, 30, 60).windows()]
    decoded = Clip(decode_audio(media, 16_000, 60), 16_000)
    assert np.array_equal(clip.samples, stored)
    assert np.array_equal(clip.levels, decoded.levels)
    assert clip.is_silent == (loud == slice(0))
    assert not ready_clip(media, 24_000, 30)
    assert not ready_clip(media, 16_000, 1.9)
