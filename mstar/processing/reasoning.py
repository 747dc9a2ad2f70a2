"""How a checkpoint marks its reasoning, and the parser that takes it out of a reply."""

from dataclasses import dataclass

from mstar.processing.tokenizer import Tokenizer

_TAGS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"))


@dataclass(frozen=True)
class ReasoningFormat:
    opening: str
    closing: str
    # The prompt has written the opening, so the reply begins inside the reasoning.
    is_open: bool = False


def find_reasoning_format(tokenizer: Tokenizer) -> ReasoningFormat | None:
    """By the chat template, since models that never reason may share a tokenizer that has tags."""
    source = str(tokenizer.chat_template)
    return next((ReasoningFormat(*tags) for tags in _TAGS if any(t in source for t in tags)), None)


class ReasoningParser:
    """Splits text into reasoning and answer, however it is cut into pieces.

    Only the start of a reply can be reasoning. As in vLLM and Dynamo, white space is kept.
    """

    def __init__(self, tags: ReasoningFormat) -> None:
        self._tags = tags
        self._may_open, self.is_inside = not tags.is_open, tags.is_open
        # Text that may yet turn out to be a tag, or the white space before the opening one.
        self._held = ""

    def push(self, text: str, last: bool = False) -> tuple[str, str]:
        text, self._held = self._held + text, ""
        opening, closing, reasoning = self._tags.opening, self._tags.closing, ""
        if self._may_open:
            start = text.lstrip()
            if start.startswith(opening):
                text, self.is_inside = start[len(opening) :], True
            elif opening.startswith(start) and not last:
                self._held = text
                return "", ""
            self._may_open = False
        if self.is_inside:
            inside, closed, text = text.partition(closing)
            reasoning = inside if closed or last else before_partial(inside, closing)
            self._held, self.is_inside = inside[len(reasoning) :], not closed
        return reasoning, text


def before_partial(text: str, tag: str) -> str:
    """The text without an ending that could be the start of `tag`."""
    starts = range(max(0, len(text) - len(tag) + 1), len(text))
    return text[: next((start for start in starts if tag.startswith(text[start:])), len(text))]
