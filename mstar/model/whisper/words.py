"""Word times, from how well each token matches each moment of a clip."""

from typing import NamedTuple

import numpy as np

from mstar.graph import TimedWord, Tokenizer
from mstar.media.recording import FRAME_SECONDS, Clip
from mstar.model.whisper.config import POSITION_SECONDS

# These put no spaces between words, so each whole character or token stands as one.
_UNSPACED = ("zh", "yue", "ja", "th", "lo", "my")
# No character is longer in UTF-8, nor so in tokens.
_CHARACTER_TOKENS = 4


class Spelling(NamedTuple):
    """A word with its punctuation, and the range of the tokens that are spoken."""

    text: str
    first: int
    stop: int


def split_words(
    tokenizer: Tokenizer, segments: list[list[int]], language: str
) -> list[list[Spelling]]:
    """Each segment's words. Token numbers run on through the segments."""
    found, stop = [], 0
    for tokens in segments:
        words: list[Spelling] = []
        for text, count in _characters(tokenizer, tokens):
            first, stop = stop, stop + count
            apart = text[:1] == " " or (language in _UNSPACED and _is_spoken(text))
            if not words or (apart and _is_spoken(words[-1].text)):
                words.append(Spelling(text, first, stop))
            else:
                last = words.pop()
                spoken_to = stop if _is_spoken(text) else last.stop
                words.append(Spelling(last.text + text, last.first, spoken_to))
        found.append([word for word in words if word.text.strip()])
    return found


def _is_spoken(text: str) -> bool:
    return any(map(str.isalnum, text))


def _characters(tokenizer: Tokenizer, tokens: list[int]) -> list[tuple[str, int]]:
    """The shortest runs of tokens that decode to whole characters, as text and a count."""
    runs, first = [], 0
    for stop in range(1, len(tokens) + 1):
        text = tokenizer.decode(tokens[first:stop])
        if text[-1:] != "\ufffd" or stop in (first + _CHARACTER_TOKENS, len(tokens)):
            runs.append((text, stop - first))
            first = stop
    return runs


def warp(match: np.ndarray) -> list[int]:
    """Dynamic time warping: per row of [tokens, positions], where the best path enters it."""
    # Per row: by position, the best total of a path that enters there, less the row's sum so far;
    # and the best totals in the row above. Running sums then stand in for a loop over positions.
    entries: list[tuple[np.ndarray, np.ndarray]] = []
    best = np.full(match.shape[1], -np.inf)
    for row in match.astype(float):
        entering = np.maximum(best, np.append(-np.inf if entries else 0, best[:-1]))
        sums = row.cumsum()
        entry = entering - (sums - row)
        entries.append((entry, best))
        best = sums + np.maximum.accumulate(entry)
    starts, position = [], match.shape[1] - 1
    for entry, above in reversed(entries):
        position = int(entry[: position + 1].argmax())
        starts.append(position)
        if position and above[position - 1] > above[position]:
            position -= 1
    return starts[::-1]


def time_words(
    segments: list[list[Spelling]], match: np.ndarray, clip: Clip
) -> list[list[TimedWord]]:
    """`match` has a row for each token, and one for the end."""
    edges = [round(position * POSITION_SECONDS / FRAME_SECONDS) for position in warp(match)]

    def timed(word: Spelling) -> TimedWord:
        first, stop = edges[word.first], edges[word.stop]
        # The path gives every pause to some word.
        if len(sounding := first + np.flatnonzero(clip.sounding[first:stop])):
            first, stop = int(sounding[0]), int(sounding[-1]) + 1
        start, end = (round(clip.start + frame * FRAME_SECONDS, 2) for frame in (first, stop))
        return TimedWord(word.text.strip(), start, end)

    return [list(map(timed, words)) for words in segments]
