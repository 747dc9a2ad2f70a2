import contextvars
import io
import time

import av
import numpy as np
import pytest
import soundfile
from PIL import Image

from mstar.engine.outputs.media import ImageProcessor
from mstar.engine.run import Output
from mstar.errors import Aborted, BadRequest
from mstar.media import decode_audio, decode_image
from mstar.media.allowance import ALLOWANCE, MAX_REQUEST_PIXELS, Allowance
from mstar.media.detect import detect_modality
from mstar.protocol import Media
from tests.support.samples import circle, encoded, recording, tone


def in_container(kind, codec, **options):
    file = io.BytesIO()
    with av.open(file, "w", kind, options) as container:
        stream = container.add_stream(codec, 48_000, layout="mono")
        frame = av.AudioFrame.from_ndarray(tone(1, 48_000)[None].astype("f4"), "flt", "mono")
        frame.sample_rate = 48_000
        container.mux(stream.encode(frame) + stream.encode(None))
    return file.getvalue()


STEREO = np.stack([tone(1, 44_100)] * 2, axis=1)
RECORDINGS = {
    "wav": recording(STEREO, 44_100, subtype="PCM_24"),
    "open-ended wav": (wav := recording(tone()))[:4]
    + b"\xff" * 4
    + wav[8:40]
    + b"\xff" * 4
    + wav[44:],
    "wav of size zero": wav[:40] + bytes(4) + wav[44:],
    "mp3 with no length": in_container("mp3", "libmp3lame", write_xing="0"),
    "8-bit wav": recording(tone(1, 8000), 8000, subtype="PCM_U8"),
    "flac": recording(STEREO, 44_100, "FLAC"),
    "ogg": recording(STEREO, 44_100, "OGG"),
    "mp3": recording(STEREO, 44_100, "MP3"),
    "mp4": in_container("mp4", "aac"),
    "webm": in_container("webm", "libopus"),
}


@pytest.mark.parametrize("kind", RECORDINGS)
def test_recordings_decode_by_content(kind):
    assert detect_modality("wrong.png", RECORDINGS[kind], ("audio",)) == "audio"
    samples = decode_audio(Media("audio", RECORDINGS[kind]), 16_000, 30)
    assert (samples.dtype, len(samples)) == (np.float32, pytest.approx(16_000, abs=1000))
    assert np.abs(np.fft.rfft(samples[:16_000], 16_000)).argmax() == 440


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "corrupt"),
        (b"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nother.wav\n", "corrupt"),
        (RECORDINGS["mp4"][:200], "corrupt"),
        (recording(np.zeros(0)), "no sound"),
        (recording(np.full(9, np.nan), subtype="FLOAT"), "not finite"),
        (recording(np.zeros(9), rate=2), "2 Hz"),
        (recording(np.zeros(8000 * 1800, np.int16), 8000, "FLAC"), "longer than the limit of 30 s"),
    ],
    ids=["empty", "playlist", "cut", "silent", "nan", "slow", "long"],
)
def test_bad_recordings_are_refused_quickly(data, message):
    started = time.monotonic()
    with pytest.raises(BadRequest, match=f"audio 'a.wav' .*{message}"):
        decode_audio(Media("audio", data, "a.wav"), 16_000, 30)
    assert time.monotonic() - started < 1


@pytest.mark.parametrize(
    ("data", "colour"),
    [
        (encoded(Image.new("RGBA", (4, 4), (0, 0, 0, 0))), (255, 255, 255)),
        (encoded(Image.new("P", (4, 4)), "GIF", transparency=0), (255, 255, 255)),
        (encoded(Image.new("I;16", (4, 4), 0x8000)), (128, 128, 128)),
        (encoded(Image.new("CMYK", (4, 4), (255, 0, 0, 0)), "TIFF"), (0, 255, 255)),
        (encoded(Image.new("RGB", (4, 4), "red"), "WEBP", lossless=True), (255, 0, 0)),
    ],
    ids=["transparent", "palette", "16-bit", "cmyk", "webp"],
)
def test_pictures_become_rgb(data, colour):
    assert detect_modality("", data, ("image",)) == "image"
    assert decode_image(Media("image", data)).getpixel((0, 0)) == colour


def test_a_phone_photo_is_turned_upright():
    exif = Image.Exif()
    exif[0x0112] = 6
    assert decode_image(Media("image", encoded(circle(), "JPEG", exif=exif))).size == (240, 320)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"hello", "is not one of: JPEG"),
        (encoded(circle())[:300], "is corrupt"),
        (encoded(Image.new("1", (9000, 9000))), "more than 64,000,000 pixels"),
    ],
    ids=["text", "cut", "huge"],
)
def test_bad_pictures_are_refused(data, message):
    with pytest.raises(BadRequest, match=message):
        decode_image(Media("image", data))


def test_a_request_has_one_allowance_and_loses_it_when_abandoned():
    picture, allowance = Media("image", encoded(circle())), Allowance(MAX_REQUEST_PIXELS - 100_000)
    context = contextvars.Context()
    context.run(ALLOWANCE.set, allowance)
    assert context.run(decode_image, picture).size == (320, 240)
    with pytest.raises(BadRequest, match="the pictures together"):
        context.run(decode_image, picture)
    allowance.abandoned = True
    with pytest.raises(Aborted):
        context.run(decode_audio, Media("audio", RECORDINGS["wav"]), 16_000, 30)


def test_an_image_output_is_a_png():
    chunk = ImageProcessor(None).encode(Output("image", {}), np.asarray(circle()))
    assert decode_image(Media("image", chunk.data)).tobytes() == circle().tobytes()


def test_a_plain_wav_file_is_read_as_libsndfile_reads_it():
    samples = np.random.default_rng(0).integers(-32768, 32768, 600_000, np.int16)
    soundfile.write(file := io.BytesIO(), samples, 16_000, format="WAV")
    whole = file.getvalue()
    for data in (whole, whole + b"LIST\0\0\0\0", whole[:-1000]):
        expected = soundfile.read(io.BytesIO(data), dtype="float32")[0]
        assert np.array_equal(decode_audio(Media("audio", data), 16_000, 60), expected)
