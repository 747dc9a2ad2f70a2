"""Tidies the output of a decoder that got stuck."""

from mstar.graph.handles import Collected
from mstar.graph.transcription import find_loop


def drop_repeats(reply: Collected) -> None:
    """Keep the first turn of each loop, and whatever the decoder said after it got out."""
    while (start := find_loop(reply.items)) is not None:
        end = max(_end_of_turns(reply.items, start, period) for period in range(1, start + 1))
        del reply.items[start:end], reply.logprobs[start:end]


def _end_of_turns(tokens: list[int], start: int, period: int) -> int:
    for index in range(start, len(tokens)):
        if tokens[index] != tokens[index - period]:
            return index - (index - start) % period
    return len(tokens)
