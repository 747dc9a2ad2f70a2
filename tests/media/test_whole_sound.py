"""All the sound that a player would play is decoded, and at the time when it would play it."""

import contextlib
import io
import mmap
import struct
from fractions import Fraction

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mstar.errors import BadRequest
from mstar.media import decode_audio
from mstar.media.sound import decode
from mstar.protocol import Media
from tests.media.saved import sound_in
from tests.support.properties import examples
from tests.support.samples import recording, tone

RATE = 16_000


def decoded(data, limit=100):
    return decode_audio(Media("audio", data), RATE, limit)


def pitch_at(samples, second):
    """Over a quarter of a second, and 0 for silence."""
    piece = samples[round(second * RATE) :][: RATE // 4]
    assert len(piece) == RATE // 4
    return 4 * np.abs(np.fft.rfft(piece)).argmax() if piece.std() > 0.05 else 0


def saved(kind, subtype=None):
    return lambda hertz, rate: recording(tone(1, rate, hertz), rate, kind, subtype)


def muxed(kind, codec, **options):
    return lambda hertz, rate: sound_in(kind, codec, rate, hertz=hertz, **options)


def claiming(wav, size):
    return wav[:4] + struct.pack("<I", size) + wav[8:40] + struct.pack("<I", size) + wav[44:]


WRITERS = {
    "wav": saved("WAV"),
    "24-bit wav": saved("WAV", "PCM_24"),
    "open-ended wav": lambda *sound: claiming(saved("WAV")(*sound), 0xFFFFFFFF),
    "wav of size zero": lambda *sound: claiming(saved("WAV")(*sound), 0),
    "flac": saved("FLAC"),
    "vorbis": saved("OGG", "VORBIS"),
    "opus": muxed("ogg", "libopus"),
    "aiff": saved("AIFF"),
    "caf": saved("CAF"),
    "webm": muxed("webm", "libopus", live="1"),
    "m4a": muxed("ipod", "aac"),
    "mp4 in fragments": muxed("mp4", "aac", movflags="empty_moov"),
    "mp3": muxed("mp3", "libmp3lame"),
    "aac": muxed("adts", "aac"),
    "ts": muxed("mpegts", "aac"),
}
MIXED = [("wav", "flac", "opus"), ("vorbis", "opus", "wav"), ("flac", "wav", "mp3")]


@pytest.mark.parametrize("forms", [*((form,) * 3 for form in WRITERS), *MIXED], ids=str)
def test_every_file_of_several_joined_is_heard(forms):
    sounds = [(400, 16_000), (600, 48_000), (800, 16_000)]
    samples = decoded(b"".join(WRITERS[f](*sound) for f, sound in zip(forms, sounds, strict=True)))
    assert len(samples) / RATE == pytest.approx(3.15, abs=0.3)
    assert [pitch_at(samples, second + 0.5) for second in range(3)] == [400, 600, 800]


def test_the_limit_covers_joined_files_together():
    with pytest.raises(BadRequest, match="longer than the limit of 2 s"):
        decoded(WRITERS["flac"](400, RATE) * 3, limit=2)


def test_a_wav_file_is_read_past_a_size_that_is_too_small_but_its_tags_are_not_sound():
    wav = recording(tone(2))
    assert np.array_equal(decoded(claiming(wav, 3200)), decoded(wav))
    chunk = b"LIST" + struct.pack("<I", 5000) + b"x" * 5000
    tag = b"ID3\4\0\0\0\0\x10\0" + b"x" * 2048
    for ending in (chunk, tag, chunk + tag):
        assert np.array_equal(decoded(wav + ending), decoded(wav))


def timed(kind, codec, starts, pictures_from=None):
    """A second of tone at each start on the file's clock."""
    file = io.BytesIO()
    with av.open(file, "w", kind, {"page_duration": "1"} if kind == "ogg" else {}) as container:
        video = None if pictures_from is None else container.add_stream("libx264", 2)
        stream = container.add_stream(codec, RATE, layout="mono")
        packets = []
        if video:
            video.width = video.height = 16
            for number in range(4):
                picture = av.VideoFrame(16, 16)
                picture.pts = 2 * pictures_from + number
                packets += video.encode(picture)
            packets += video.encode(None)
        stream.codec_context.open()
        size = stream.codec_context.frame_size
        for start in starts:
            for at in range(0, RATE, size):
                piece = tone(2)[None, at : at + size].astype("f4")
                frame = av.AudioFrame.from_ndarray(piece, "flt", "mono")
                frame.sample_rate, frame.time_base = RATE, Fraction(1, RATE)
                frame.pts = start * RATE + at
                packets += stream.encode(frame)
        packets += stream.encode(None)
        container.mux(sorted(packets, key=lambda packet: packet.dts * packet.time_base))
    return file.getvalue()


@pytest.mark.parametrize(
    ("kind", "codec", "starts", "pictures_from", "heard"),
    [
        ("matroska", "aac", [0, 10], 0, [0, 10]),
        ("webm", "libopus", [0, 5, 45], None, [0, 5, 45]),
        ("ogg", "libopus", [0, 10], None, [0, 10]),
        ("mp4", "aac", [0, 10], None, [0, 10]),
        ("mp4", "aac", [10], 0, [10]),
        ("mp4", "aac", [10], None, [10]),
        ("flv", "aac", [3, 10], 0, [3, 10]),
        # A broadcast's clock starts anywhere, and so does an excerpt's.
        ("mpegts", "aac", [5003, 5030], 5000, [3, 30]),
        ("matroska", "aac", [5000, 5004], None, [0, 4]),
        # No pause is this long.
        ("matroska", "aac", [0, 50_000], None, [0, 1]),
    ],
    ids=str,
)
def test_sound_lies_where_the_files_clock_puts_it(kind, codec, starts, pictures_from, heard):
    samples = decoded(timed(kind, codec, starts, pictures_from))
    assert len(samples) / RATE == pytest.approx(heard[-1] + 1, abs=0.25)
    assert [n for n in range(heard[-1] + 1) if pitch_at(samples, n + 0.4)] == heard


@pytest.mark.parametrize("gains", [(1, -1), (-0.6, 1), (1, -1, 1, -1), (1, 1, -1)], ids=str)
def test_an_inverted_channel_does_not_cancel_the_others(gains):
    channels = tone()[:, None] * gains + 0.1
    samples = decoded(recording(channels, subtype="FLOAT"))
    assert samples.std() == pytest.approx(tone().std() * np.abs(gains).mean(), rel=0.01)


@pytest.mark.parametrize(
    "data",
    [
        lambda: recording(tone(40), kind="FLAC"),
        lambda: sound_in("ogg", "libopus", seconds=40),
        lambda: sound_in("webm", "libopus", seconds=40, live="1"),
        lambda: sound_in("mp4", "aac", RATE, seconds=40, movflags="empty_moov", frag_duration="1M"),
        lambda: sound_in("adts", "aac", RATE, seconds=40),
    ],
    ids=["flac", "ogg", "webm", "mp4", "aac"],
)
def test_a_recording_that_was_interrupted_gives_what_it_has(data):
    whole = data()
    for cut in (0.9, 0.9013, 0.95):
        samples = decoded(whole[: round(cut * len(whole))])
        assert len(samples) / RATE == pytest.approx(40 * cut, abs=1.5)
        np.testing.assert_allclose(samples[: 34 * RATE], decoded(whole)[: 34 * RATE], atol=1e-3)


def test_a_length_that_a_recorder_never_filled_in_is_not_believed():
    mp4, webm = sound_in("mp4", "aac", movflags="empty_moov"), sound_in("webm", "libopus")
    for box in (b"mvhd", b"mdhd"):
        place = mp4.index(box) + 20
        mp4 = mp4[:place] + b"\xff\xff\xff\xfe" + mp4[place + 4 :]
    place = webm.index(b"D\x89\x88") + 3
    webm = webm[:place] + struct.pack(">d", 1e12) + webm[place + 8 :]
    assert [pitch_at(decoded(data), 0.5) for data in (mp4, webm)] == [440, 440]


@pytest.mark.parametrize("form", ["wav", "flac", "mp3", "m4a"])
def test_any_buffer_is_decoded(form):
    data = WRITERS[form](400, RATE)
    (mapped := mmap.mmap(-1, len(data))).write(data)
    for buffer in (mapped, memoryview(data)):
        assert np.array_equal(decoded(buffer), decoded(data))


@pytest.fixture(scope="module")
def intact():
    return [write(400, RATE) for write in WRITERS.values()]


@pytest.mark.filterwarnings("error")
@examples(200)
@given(
    number=st.integers(0, len(WRITERS) - 1),
    damage=st.lists(st.tuples(st.integers(-600, 600), st.binary(max_size=8))),
    length=st.integers(0, 600) | st.none(),
    is_large=st.booleans(),
)
def test_a_damaged_file_is_decoded_or_refused_without_a_traceback(
    intact, number, damage, length, is_large
):
    data = bytearray(intact[number])
    for place, wrong in damage:
        data[place % len(data) : place % len(data) + len(wrong)] = wrong
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("sys.stderr", printed := io.StringIO())
        patch.setattr(decode, "_MOST_COPIED_BYTES", 0 if is_large else 1 << 30)
        with contextlib.suppress(BadRequest):
            assert np.isfinite(decoded(bytes(data[:length]), 5)).all()
    assert not printed.getvalue()
