"""Recorded sentences joined into longer recordings, with the time of every word."""

import difflib
import json
import subprocess
import sys

import numpy as np
import soundfile
import soxr

from tests.support.samples import words

RATE = 16_000


_ESPEAK = """
import ctypes, sys, espeakng_loader
library = ctypes.CDLL(espeakng_loader.get_library_path())
@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)
def write(samples, count, events):
    sys.stdout.buffer.write(ctypes.string_at(samples, 2 * count))
    return 0
assert library.espeak_Initialize(2, 0, espeakng_loader.get_data_path().encode(), 0) == 22050
library.espeak_SetSynthCallback(write)
library.espeak_SetVoiceByName(sys.argv[2].encode())
library.espeak_SetParameter(1, 140, 0)
library.espeak_Synth(text := sys.argv[1].encode(), len(text) + 1, 0, 1, 0, 1, None, None)
"""


def espeak(text, voice):
    """In a process of its own, since the library's state is global."""
    pcm = subprocess.check_output([sys.executable, "-c", _ESPEAK, text, voice])
    return soxr.resample(np.frombuffer(pcm, "<i2") / np.float32(2**16), 22_050, RATE)


def read_clip(path):
    """Samples, and (word, start, end) for each word."""
    aligned = json.loads(path.with_suffix(".words.json").read_text())["w"]
    spoken = [w for w in aligned if w["t"][0].isalpha()]
    times = [(w["t"].partition("(")[0], w["b"], w["b"] + w["d"]) for w in spoken]
    return soundfile.read(path, dtype="float32")[0], times


def joined(clips, seconds, longest_pause=0.0, seed=0):
    """Clips in a random order, up to at least `seconds`, and each sentence's word times."""
    sources, random = [read_clip(path) for path, _ in clips], np.random.default_rng(seed)
    parts, sentences, offset = [], [], 0.0
    while offset < seconds:
        samples, times = sources[random.integers(len(sources))]
        parts += [samples, np.zeros(int(random.uniform(0, longest_pause) * RATE), np.float32)]
        sentences.append([(word, offset + start, offset + end) for word, start, end in times])
        offset += (len(parts[-2]) + len(parts[-1])) / RATE
    return np.concatenate(parts), sentences


def compare(sentence, timed_words):
    """The share of the sentence that was heard in its place, and each word's error in seconds."""
    near = [w for w in timed_words if sentence[0][1] < w["end"] and w["start"] < sentence[-1][2]]
    heard = [(part, w) for w in near for part in words(w["word"])]
    matcher = difflib.SequenceMatcher(None, [w for w, *_ in sentence], [w for w, _ in heard], False)
    pairs = [
        (sentence[a + step], heard[b + step][1])
        for a, b, size in matcher.get_matching_blocks()
        for step in range(size)
    ]
    errors = [
        (found["start"] - start, found["end"] - end)
        for (_, start, end), found in pairs
        # A hyphenated pair has one time for both its words.
        if len(words(found["word"])) == 1
    ]
    return len(pairs) / len(sentence), errors
