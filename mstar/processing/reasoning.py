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

    Only the start of a reply can be reasoning. The line breaks beside the tags belong to neither.
    """

    def __init__(self, tags: ReasoningFormat) -> None:
        self._tags = tags
        self._may_open, self.is_inside = not tags.is_open, tags.is_open
        self._follows_tag = tags.is_open
        # Text that may yet turn out to be a tag, or the white space before one.
        self._held = ""

    def push(self, text: str, last: bool = False) -> tuple[str, str]:
        text, self._held = self._held + text, ""
        opening, closing, reasoning = self._tags.opening, self._tags.closing, ""
        if self._may_open:
            start = text.lstrip()
            if start.startswith(opening):
                text, self.is_inside, self._follows_tag = start[len(opening) :], True, True
            elif opening.startswith(start) and not last:
                self._held = text
                return "", ""
            self._may_open = False
        if self.is_inside:
            inside, closed, text = self._trim(text).partition(closing)
            if closed:
                reasoning, self.is_inside, self._follows_tag = inside.rstrip("\n"), False, True
            else:
                reasoning = inside if last else before_partial(inside, closing).rstrip("\n")
                self._held = inside[len(reasoning) :]
        return reasoning, self._trim(text)

    def _trim(self, text: str) -> str:
        if self._follows_tag:
            text = text.lstrip("\n")
            self._follows_tag = not text
        return text


def before_partial(text: str, tag: str) -> str:
    """The text without an ending that could be the start of `tag`."""
    starts = range(max(0, len(text) - len(tag) + 1), len(text))
    return text[: next((start for start in starts if tag.startswith(text[start:])), len(text))]
