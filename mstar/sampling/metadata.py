"""The row of 32-bit words that tells the sampler how to sample one token."""

import math

import numpy as np

from mstar.transport.messages import Sampling

# Integer columns.
SLOT, KEY_LOW, KEY_HIGH, POSITION, TOP_K, MASK, PENALISED = range(7)
# Float columns.
TEMPERATURE, TOP_P, LOG_MIN_P, REPETITION, PRESENCE, FREQUENCY = range(8, 14)
WIDTH = 16

# An entry of the penalty table is twice the times that the token was generated, plus one if it is
# in the prompt. It saturates here.
MAX_SEEN = 32_000
# Multipliers of a 32-bit integer hash (Chris Wellons's lowbias32).
HASH_FIRST, HASH_SECOND = 0x7FEB352D, 0x846CA68B
# Scores are clamped to this size, so that no arithmetic on them overflows.
MAX_SCORE = 1e30
# Below this temperature sampling is greedy in all but name.
_MIN_TEMPERATURE = 1e-5


def describe(sampling: Sampling, slot: int, seed: int, mask: int) -> np.ndarray:
    row = np.zeros(WIDTH, np.int32)
    row[KEY_LOW : KEY_HIGH + 1] = np.array([seed], np.int64).view(np.int32)
    row[[SLOT, TOP_K, MASK, PENALISED]] = slot, sampling.top_k, mask, sampling.is_penalised
    row.view(np.float32)[TEMPERATURE : FREQUENCY + 1] = (
        sampling.temperature if sampling.temperature >= _MIN_TEMPERATURE else 0,
        max(sampling.top_p, 1e-30),
        math.log(sampling.min_p) if sampling.min_p else -math.inf,
        sampling.repetition_penalty,
        sampling.presence_penalty,
        sampling.frequency_penalty,
    )
    return row
