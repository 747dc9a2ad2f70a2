"""Speech from eSpeak NG, as short clips and as very long or very large files."""

import ctypes
import functools
import io

import av
import espeakng_loader
import numpy as np

from tests.support.samples import recording

RATE = 22_050
_SYNCHRONOUS = 2
_SENTENCE = b"The red bird sings on every cold morning while we walk to town."


@functools.cache
def _spoken():
    library, parts = ctypes.CDLL(espeakng_loader.get_library_path()), []

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(ctypes.c_short), ctypes.c_int, ctypes.c_void_p)
    def collect(samples, count, _):
        parts.extend(samples[:count])
        return 0

    path = espeakng_loader.get_data_path().encode()
    assert library.espeak_Initialize(_SYNCHRONOUS, 0, path, 0) == RATE
    library.espeak_SetSynthCallback(collect)
    library.espeak_SetVoiceByName(b"en")
    library.espeak_Synth(_SENTENCE, ctypes.c_size_t(len(_SENTENCE) + 1), 0, 0, 0, 0, None, None)
    return np.array(parts + [0] * (RATE // 2), np.int16)


def clip(seconds=3):
    return recording(np.resize(_spoken(), seconds * RATE), RATE)


def long_mp3(minutes):
    """An MP3 with no header is its frames end to end, so one minute is encoded and repeated."""
    file, bare = io.BytesIO(), {"write_xing": "0", "id3v2_version": "0"}
    with av.open(file, "w", "mp3", bare) as container:
        stream = container.add_stream("mp3", 44_100, layout="mono", bit_rate=48_000)
        frame = av.AudioFrame.from_ndarray(np.resize(_spoken(), (1, 60 * RATE)), "s16", "mono")
        frame.sample_rate = RATE
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue() * minutes


def large_wav(mebibytes):
    """Eight channels of doubles at a high rate, so that the bytes are many and the seconds few."""
    samples = np.resize(_spoken().repeat(8) / 32768, (mebibytes << 20) // 64 - 16)
    return recording(
        np.broadcast_to(samples[:, None], (len(samples), 8)), 8 * RATE, subtype="DOUBLE"
    )
