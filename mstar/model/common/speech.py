"""Speaking a text: its checks, its passages, and the loop that speaks them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from mstar import graph

MAX_CHARACTERS = 20_000


@dataclass(kw_only=True)
class Passage(graph.Prompt):
    """A few sentences, which have a sequence of their own."""

    prefill: list[Any]
    sampling: graph.Sampling
    # The most decode steps, unless the client sets a limit.
    limit: int


@dataclass(kw_only=True)
class SpeechPrompt(graph.Prompt):
    passages: list[Passage]
    # The most decode steps of all the passages together, if the client set that.
    limit: int | None


def checked_text(text: str | list[int], most: int = MAX_CHARACTERS) -> str:
    if not isinstance(text, str):
        raise graph.BadRequest("this model speaks text, not token ids")
    if len(text) > most:
        raise graph.BadRequest(f"the text has {len(text)} characters, and may have {most}")
    if not text.strip():
        raise graph.BadRequest("the text is empty")
    return text


def prepare_passages(
    text: str | list[int], size: int, limit: int | None, read: Callable[[str, int | None], Passage]
) -> SpeechPrompt:
    """`read` gets each passage's text, and the client's limit if that must fit after it."""
    pieces = graph.split_passages(graph.strip_markdown(checked_text(text)), size)
    passages = [read(piece, limit if len(pieces) == 1 else None) for piece in pieces]
    tokens = sum(passage.prompt_tokens for passage in passages)
    return SpeechPrompt(prompt_tokens=tokens, passages=passages, limit=limit)


async def speak_passages(
    request: graph.Request,
    prompt: SpeechPrompt,
    sample_rate: int,
    speak: Callable[[graph.Request, str, Any, int], graph.Ref | graph.Stream],
) -> None:
    """`speak` gets a name, a passage and its limit, and gives the steps taken or their count."""
    if not prompt.passages:
        graph.output_silence(request, sample_rate)
    left = prompt.limit
    async for number, passage in request.pace(prompt.passages):
        # A sequence's name seeds its sampling.
        steps = speak(request, f"passage {number}", passage, left or passage.limit)
        # Passages that share one limit must take turns.
        if left and number + 1 < len(prompt.passages):
            if isinstance(steps, graph.Stream):
                left -= len((await request.collect(steps)).items)
            else:
                left -= await steps
            if not left:
                break
