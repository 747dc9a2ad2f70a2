"""What every model that speaks shares: its voices, and cutting text into sentences."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import numpy as np

from mstar.config.strict import describe_unknown
from mstar.errors import BadRequest
from mstar.graph.request import Request

_WORDS = msgspec.yaml.decode(Path(__file__).with_name("speech.yaml").read_bytes())
OPENAI_VOICES = tuple(_WORDS["openai_voices"])

# Only a run's first mark may begin a match, or a long run would be scanned from each of them.
_SENTENCE_END = re.compile(r"""(?<![.!?…])[.!?…]+["'”’)\]]*\s+|[。！？]+[”’」』）]*\s*|\n\s*\n""")
_ANY_OF = {kind: "|".join(map(re.escape, words)) for kind, words in _WORDS.items()}
_TITLE = re.compile(rf"\b(?:{_ANY_OF['titles']})$")
_SHORT_FORM = re.compile(rf"\b(?:{_ANY_OF['short_forms']})$")
_PART_OF_NAME = re.compile(rf'(?<![^\s("“.])(?:{_ANY_OF["parts_of_names"]}|[A-HJ-Z])$')
_LETTER_AS_LABEL = re.compile(rf"(?i:{_ANY_OF['labels']}) [A-Z]$")
_OPENING_WORD = re.compile(rf"(?:{_ANY_OF['opening_words']})\b(?!\.)")
_SILENCE_SECONDS = 0.25
# Where to cut a sentence that is too long, from best to worst.
_PAUSES = (re.compile(r"[,;:—]\s|[，、；：]"), re.compile(r"\s"))


@dataclass(frozen=True)
class Voices:
    """`aliases` maps OpenAI's names to the model's. Those that it leaves out get the default."""

    names: Sequence[str]
    default: str
    aliases: Mapping[str, str] = field(default_factory=dict)

    def resolve(self, name: str | None) -> str:
        if name is not None and name in self.names:
            return name
        if name is None or name in OPENAI_VOICES:
            alias = self.aliases.get(name or "", "")
            return alias if alias in self.names else self.default
        raise BadRequest(describe_unknown("voice", name, self.names))


def split_sentences(text: str, max_characters: int) -> list[str]:
    """The text's sentences. One that is too long is cut at a pause, or else between words."""
    sentences, start = [], 0
    for end in _SENTENCE_END.finditer(text):
        if not _follows_abbreviation(end):
            sentences.append(text[start : end.end()])
            start = end.end()
    sentences.append(text[start:])
    return [piece for s in sentences for piece in _fit(" ".join(s.split()), max_characters)]


def split_passages(text: str, max_characters: int) -> list[str]:
    """Runs of whole sentences, for a model that sounds better with some context."""
    passages: list[str] = []
    for sentence in split_sentences(text, max_characters):
        # A heading has no mark at its end, and would run on into what follows.
        is_open = passages and not passages[-1][-1].isalnum()
        if is_open and len(passages[-1]) + 1 + len(sentence) <= max_characters:
            is_wide = unicodedata.east_asian_width(passages[-1][-1]) in ("W", "F")
            passages[-1] += sentence if is_wide else f" {sentence}"
        else:
            passages.append(sentence)
    return passages


def output_silence(request: Request, sample_rate: int) -> None:
    """The reply to text with nothing to say, which clients that send each sentence do send."""
    silence = np.zeros(int(_SILENCE_SECONDS * sample_rate), np.float32)
    request.output("audio", silence, sample_rate=sample_rate)


def _follows_abbreviation(end: re.Match[str]) -> bool:
    if end[0].rstrip() != "." or end[0].count("\n") > 1:
        return False
    before = end.string[max(0, end.start() - 12) : end.start()]
    after = end.string[end.end() : end.end() + 12]
    if _TITLE.search(before):
        return True
    if _PART_OF_NAME.search(before):
        return not (_OPENING_WORD.match(after) or _LETTER_AS_LABEL.search(before))
    if after[:1].isdigit() and before.endswith("No"):
        return True
    return bool(_SHORT_FORM.search(before)) and (after[:1].isdigit() or after[:1].islower())


def _fit(sentence: str, limit: int) -> list[str]:
    pieces, start = [], 0
    while len(sentence) - start > limit:
        found = (list(pause.finditer(sentence, start, start + limit)) for pause in _PAUSES)
        cut = next((pauses[-1].end() for pauses in found if pauses), start + limit)
        pieces.append(sentence[start:cut].strip())
        start = cut
    return [piece for piece in (*pieces, sentence[start:].strip()) if piece]
