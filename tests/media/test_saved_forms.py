"""Each form of a file gives what a person would see or hear."""

import functools
import struct
import sys
import time
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from mstar.errors import BadRequest
from mstar.media import decode_audio, decode_frames, decode_image, decode_video
from mstar.media.detect import detect_modality
from mstar.media.sound import decode
from mstar.protocol import Media
from tests.media.saved import corners, film, heic, long_sound, pixel_bomb, quadrants, sound_in
from tests.support.properties import examples
from tests.support.samples import encoded, recording, tone
from tests.support.videos import number_of

EVERYTHING = ("text", "image", "audio", "video")
NAMES = ("", "IMG_0001.JPG", "wrong.mp4", "wrong.WAV", "../../été", "//[")
COLOUR, BLACK = quadrants(), Image.new("RGB", (96, 64))
GREY = COLOUR.convert("L")
DEEP = np.asarray(GREY).astype(np.uint16) * 257
WHITE_FIRST = np.where(np.arange(4)[:, None], corners(COLOUR), 255)


def assert_detected(data, modality):
    assert {detect_modality(name, data, EVERYTHING) for name in NAMES} == {modality}


def animation(kind, **options):
    return encoded(quadrants(), kind, save_all=True, append_images=[BLACK.copy()], **options)


def see_through():
    picture = COLOUR.convert("RGBA")
    picture.paste((0, 0, 0, 0), (0, 0, 48, 32))
    return picture


def with_palette(kind, **options):
    picture = COLOUR.quantize(4)
    return encoded(picture, kind, **{name: picture.getpixel((0, 0)) for name in options})


IN_COLOUR = {
    "cmyk jpeg": lambda: encoded(COLOUR.convert("CMYK"), "JPEG"),
    "cmyk tiff": lambda: encoded(COLOUR.convert("CMYK"), "TIFF", compression="tiff_lzw"),
    "progressive jpeg": lambda: encoded(COLOUR, "JPEG", progressive=True),
    "jpeg with a second picture": lambda: animation("MPO"),
    "jpeg with damaged exif": lambda: encoded(COLOUR, "JPEG", exif=b"Exif\0\0MM\0*\0\0\0\x08\xff"),
    "png with damaged exif": lambda: encoded(COLOUR, "PNG", exif=b"Exif\0\0nonsense"),
    "16-bit ppm": lambda: b"P6 96 64 65535\n" + (np.uint16(COLOUR) * 257).byteswap().tobytes(),
    "palette png": lambda: with_palette("PNG"),
    "palette bmp": lambda: with_palette("BMP"),
    "animated gif": lambda: animation("GIF"),
    "animated png": lambda: animation("PNG"),
    "animated webp": lambda: animation("WEBP", quality=95),
    "pages of tiff": lambda: animation("TIFF"),
    "webp": lambda: encoded(COLOUR, "WEBP", quality=95),
    "avif": lambda: encoded(COLOUR, "AVIF", speed=10),
    "heic": lambda: heic(COLOUR),
    "heic in tiles": lambda: heic(quadrants((192, 128)), tile_size=64),
}
IN_GREY = {
    "grey jpeg": lambda: encoded(GREY, "JPEG"),
    "grey and alpha": lambda: encoded(GREY.convert("LA")),
    "16-bit png": lambda: encoded(Image.fromarray(DEEP)),
    "16-bit big-endian tiff": lambda: encoded(Image.fromarray(DEEP.astype(">u2")), "TIFF"),
    "10-bit pgm": lambda: b"P5 96 64 1023\n" + (DEEP >> 6).byteswap().tobytes(),
    "10-bit heic": lambda: heic(Image.fromarray(DEEP)),
    "float tiff to 1": lambda: encoded(Image.fromarray(np.float32(GREY) / 255), "TIFF"),
    "float tiff to 255": lambda: encoded(GREY.convert("F"), "TIFF"),
}
SEE_THROUGH = {
    "png with alpha": lambda: encoded(see_through()),
    "webp with alpha": lambda: encoded(see_through(), "WEBP", lossless=True),
    "heic with alpha": lambda: heic(see_through()),
    "png with a clear colour": lambda: encoded(COLOUR, transparency=COLOUR.getpixel((0, 0))),
    "gif with a clear entry": lambda: with_palette("GIF", transparency=True),
}
PICTURES = IN_COLOUR | IN_GREY | SEE_THROUGH


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize("form", PICTURES)
def test_a_picture_keeps_its_colours(form):
    assert_detected(data := PICTURES[form](), "image")
    picture = decode_image(Media("image", data))
    assert (picture.mode, 2 * picture.width) == ("RGB", 3 * picture.height)
    expected = corners(GREY.convert("RGB") if form in IN_GREY else COLOUR)
    np.testing.assert_allclose(
        corners(picture), WHITE_FIRST if form in SEE_THROUGH else expected, atol=6
    )


def test_deep_grey_may_have_a_clear_level():
    data = encoded(Image.fromarray(DEEP), transparency=int(DEEP[0, 0]))
    levels = corners(decode_image(Media("image", data)))[:, 0]
    assert levels.tolist() == [255, *corners(GREY)[1:]]


# By EXIF orientation, what a camera did to the upright picture.
STORED = {2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM", 5: "TRANSPOSE"}
STORED |= {6: "ROTATE_90", 7: "TRANSVERSE", 8: "ROTATE_270"}


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIC"])
def test_every_orientation_comes_out_upright(kind):
    for orientation, change in STORED.items():
        stored, exif = COLOUR.transpose(Image.Transpose[change]), Image.Exif()
        exif[0x0112] = orientation
        options = {"exif": exif.tobytes()} | ({"speed": 10} if kind == "AVIF" else {})
        data = heic(stored, **options) if kind == "HEIC" else encoded(stored, kind, **options)
        picture = decode_image(Media("image", data))
        assert picture.size == COLOUR.size
        np.testing.assert_allclose(corners(picture), corners(COLOUR), atol=8)


def test_heic_without_its_package_says_what_is_missing(monkeypatch):
    media = Media("image", heic(COLOUR))
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(BadRequest, match=r"HEIC, .* 'mstar install heic'"):
        decode_image(media)


def resized(data, mark, offset, layout, side):
    """The file with another size in its header."""
    start, size = data.index(mark) + offset, struct.pack(layout, side, side)
    return data[:start] + size + data[start + len(size) :]


def huge_tiff():
    data = encoded(COLOUR, "TIFF")
    for tag, side in zip((256, 257), COLOUR.size, strict=True):
        data = data.replace(*(struct.pack("<HHII", tag, 4, 1, n) for n in (side, 60_000)))
    return data


BOMBS = {
    "png": pixel_bomb,
    "png just over": lambda: pixel_bomb(8008),
    "jpeg": lambda: resized(encoded(COLOUR, "JPEG"), b"\xff\xc0", 5, ">HH", 60_000),
    "gif": lambda: resized(encoded(COLOUR, "GIF"), b"GIF", 6, "<HH", 60_000),
    "bmp": lambda: resized(encoded(COLOUR, "BMP"), b"BM", 18, "<ii", 60_000),
    "tiff": huge_tiff,
    "ppm": lambda: b"P6 60000 60000 255\n",
    "webp": lambda: resized(encoded(COLOUR, "WEBP"), b"\x9d\x01\x2a", 3, "<HH", 16_383),
    "heic": lambda: resized(heic(quadrants((64, 64))), b"ispe", 8, ">II", 9000),
    "avif": lambda: resized(encoded(COLOUR, "AVIF", speed=10), b"ispe", 8, ">II", 9000),
}


@pytest.mark.parametrize("form", BOMBS)
def test_a_pixel_bomb_is_refused_from_its_header(form):
    with pytest.raises(BadRequest, match="more than 64,000,000 pixels"):
        decode_image(Media("image", BOMBS[form]()))


def plain(kind, subtype, rate, channels):
    return recording(np.stack([tone(1, rate)] * channels, axis=1), rate, kind, subtype)


SOUNDS = {
    f"{kind} {subtype} {rate} x{channels}": functools.partial(plain, kind, subtype, rate, channels)
    for kind, subtype, rate, channels in [
        ("WAV", "PCM_U8", 11_025, 1),
        ("WAV", "PCM_16", 7_350, 1),
        ("WAV", "PCM_32", 192_000, 2),
        ("WAV", "FLOAT", 384_000, 1),
        ("WAV", "DOUBLE", 22_050, 3),
        ("WAV", "ULAW", 8_000, 1),
        ("WAV", "ALAW", 8_000, 2),
        ("WAV", "IMA_ADPCM", 22_050, 2),
        ("WAVEX", "PCM_24", 96_000, 6),
        ("WAVEX", "PCM_16", 16_000, 32),
        ("RF64", "PCM_24", 48_000, 2),
        ("W64", "PCM_16", 44_100, 2),
        ("AIFF", "PCM_24", 88_200, 2),
        ("CAF", "ALAC_16", 44_100, 2),
        ("AU", "ULAW", 8_000, 1),
        ("FLAC", "PCM_24", 96_000, 8),
        ("OGG", "VORBIS", 32_000, 2),
        ("OGG", "OPUS", 48_000, 1),
    ]
} | {
    " ".join(map(str, form)): functools.partial(sound_in, *form)
    for form in [
        ("mp3", "libmp3lame", 8_000, "mono"),
        ("mp3", "libmp3lame", 44_100, "stereo"),
        ("ipod", "aac", 44_100, "stereo"),
        ("mp4", "aac", 48_000, "stereo"),
        ("mov", "alac", 48_000, "5.1"),
        ("adts", "aac", 22_050, "mono"),
        ("webm", "libopus", 48_000, "stereo"),
        ("matroska", "pcm_f32le", 48_000, "7.1"),
        ("matroska", "pcm_s24le", 16_000, "hexadecagonal"),
        ("asf", "wmav2", 44_100, "stereo"),
        ("3gp", "aac", 32_000, "mono"),
    ]
}


def pitch_and_level(samples):
    """Of half a second at 16 kHz."""
    assert len(samples) == 8000
    return 2 * np.abs(np.fft.rfft(samples)).argmax(), samples.std() * 2**0.5


@pytest.mark.parametrize("form", SOUNDS)
def test_a_recording_keeps_its_pitch_level_and_length(form):
    assert_detected(data := SOUNDS[form](), "audio")
    samples = decode_audio(Media("audio", data), 16_000, 30)
    assert len(samples) / 16_000 == pytest.approx(1, abs=0.1)
    assert pitch_and_level(samples[4000:12_000]) == (440, pytest.approx(0.5, abs=0.08))


def test_sound_in_one_channel_alone_is_heard():
    channels = np.stack([np.zeros(16_000), tone()], axis=1)
    samples = decode_audio(Media("audio", recording(channels)), 16_000, 30)
    np.testing.assert_allclose(samples, tone() / 2, atol=1e-4)


def test_joined_files_of_different_rates_and_channels_are_both_heard():
    bare = {"write_xing": "0", "id3v2_version": "0"}
    first = sound_in("mp3", "libmp3lame", 44_100, "stereo", **bare)
    second = sound_in("mp3", "libmp3lame", 48_000, "mono", hertz=880, **bare)
    samples = decode_audio(Media("audio", first + second), 16_000, 30)
    assert len(samples) / 16_000 == pytest.approx(2, abs=0.15)
    assert [pitch_and_level(samples[n : n + 8000])[0] for n in (4000, 22_000)] == [440, 880]


LONG = {
    "wav": lambda: recording(np.zeros(1000 * 610, np.int16), 1000),
    "8-bit wav": lambda: recording(np.zeros(1000 * 610, np.int16), 1000, subtype="PCM_U8"),
    "flac": lambda: recording(np.zeros(1000 * 610, np.int16), 1000, "FLAC"),
    "ogg": lambda: long_sound("ogg", "libopus", 610, {"frame_duration": "60"}),
    "m4a": lambda: long_sound("ipod", "aac", 610),
    "mp3 with no length": lambda: long_sound("mp3", "libmp3lame", 610, write_xing="0"),
    "webm with no length": lambda: long_sound("webm", "libopus", 610, live="1"),
}


@pytest.mark.parametrize("form", LONG)
def test_a_long_recording_is_refused_before_any_of_it_is_decoded(form):
    media = Media("audio", LONG[form]())
    began = time.process_time()
    with pytest.raises(BadRequest, match="longer than the limit of 600 s"):
        next(decode.sound_blocks(media, 600))
    assert time.process_time() - began < 1
    assert len(next(decode.sound_blocks(media, 610))[1])


def frames_of(data, fps=1):
    return decode_video(Media("video", data), fps=fps, max_frames=64)


FILMS = {
    "h264": {},
    "bt.709": {"colorspace": 1},
    "full range": {"pix_fmt": "yuvj420p"},
    "10-bit hevc": {"kind": "mov", "codec": "libx265", "pix_fmt": "yuv420p10le"}
    | {"options": {"x265-params": "log-level=none", "preset": "ultrafast"}},
    "vp9": {"kind": "webm", "codec": "libvpx-vp9"},
    "mkv": {"kind": "matroska"},
    "ts": {"kind": "mpegts"},
    "flv": {"kind": "flv"},
    "wmv": {"kind": "asf", "codec": "wmv2"},
    "mpg": {"kind": "mpeg", "codec": "mpeg2video", "time_base": Fraction(1, 25)},
    "motion jpeg": {"kind": "avi", "codec": "mjpeg", "pix_fmt": "yuvj422p"},
}


@pytest.mark.parametrize("form", FILMS)
def test_a_video_keeps_its_colours(form):
    data = film(dict.fromkeys(range(0, 2000, 40), COLOUR), **FILMS[form])
    assert_detected(data, "video")
    _, frame = frames_of(data).frames
    np.testing.assert_allclose(corners(frame), corners(COLOUR), atol=6)


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("mirrored", [False, True])
def test_a_turned_or_mirrored_video_comes_out_upright(degrees, mirrored):
    stored = COLOUR.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if mirrored else COLOUR
    data = film({0: stored.rotate(-degrees, expand=True)}, display=(degrees, mirrored))
    [frame] = decode_frames(Media("video", data), 1)
    assert frame.shape == (64, 96, 3)
    np.testing.assert_allclose(corners(Image.fromarray(frame)), corners(COLOUR), atol=6)


@pytest.mark.parametrize(("kind", "codec"), [("mp4", "libx264"), ("webm", "libvpx")])
def test_a_video_of_varying_rate_is_sampled_by_the_clock(kind, codec):
    """A screen recording: a busy second, a still of three, then a frame each 200 ms."""
    moments = [*range(0, 1001, 40), *range(4000, 5900, 200), 5960]
    taken = frames_of(film({moment: moment // 40 for moment in moments}, kind, codec))
    assert [40 * number_of(frame) for frame in taken.frames] == [480, 1000, 1000, 1000, 4400, 5400]
    assert taken.times == pytest.approx([0.48, 1, 2, 3, 4.4, 5.4], abs=0.01)


def test_a_file_that_no_signature_fits_goes_by_its_extension_in_any_case():
    assert detect_modality("../Été.MP3", b"\0" * 9, EVERYTHING) == "audio"
    for name in ("notes.txt", "//[", "data:audio/mpeg,"):
        with pytest.raises(BadRequest, match="is not a picture, a recording or a video"):
            detect_modality(name, b"\0" * 9, EVERYTHING)


@functools.cache
def intact():
    pictures = [PICTURES[form]() for form in ("heic", "avif", "cmyk tiff", "animated gif", "webp")]
    sounds = [
        sound_in("mp4", "aac", 8000),
        sound_in("webm", "libopus"),
        plain("FLAC", None, 8000, 2),
    ]
    moments = {n * n * 40: n for n in range(6)}
    return [*pictures, *sounds, film(moments), film(moments, "webm", "libvpx")]


@pytest.mark.filterwarnings("ignore")
@examples(150)
@given(st.integers(0, 9), st.lists(st.tuples(st.integers(-900, 900), st.binary(max_size=4))))
def test_a_damaged_file_is_decoded_or_refused(number, damage):
    data = bytearray(intact()[number])
    for place, wrong in damage:
        start = place % len(data)
        data[start : start + len(wrong)] = wrong
    try:
        media = Media(detect_modality("", bytes(data), EVERYTHING), bytes(data))
        if media.modality == "image":
            assert decode_image(media).mode == "RGB"
        elif media.modality == "audio":
            assert np.isfinite(decode_audio(media, 8000, 5)).all()
        else:
            assert decode_video(media, fps=1, max_frames=4).frames
    except BadRequest:
        pass
