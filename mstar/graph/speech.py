"""What every model that speaks shares: its voices, and cutting text into sentences."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from mstar.config.strict import describe_unknown
from mstar.errors import BadRequest

OPENAI_VOICES = (
    "alloy",
    "ash",
    "ballad",
    "cedar",
    "coral",
    "echo",
    "fable",
    "marin",
    "nova",
    "onyx",
    "sage",
    "shimmer",
    "verse",
)

# Only a run's first mark may begin a match, or a long run would be scanned from each of them.
_SENTENCE_END = re.compile(r"""(?<![.!?…])[.!?…]+["'”’)\]]*\s+|[。！？]+[”’」』）]*\s*|\n\s*\n""")
_ABBREVIATION = re.compile(r"\b(?:Mr|Mrs|Ms|Dr|Prof|St|Jr|Sr|vs|e\.g|i\.e|[A-HJ-Z])\.\s+$")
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
        if not _ABBREVIATION.search(text, max(start, end.start() - 8), end.end()):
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


def _fit(sentence: str, limit: int) -> list[str]:
    pieces, start = [], 0
    while len(sentence) - start > limit:
        found = (list(pause.finditer(sentence, start, start + limit)) for pause in _PAUSES)
        cut = next((pauses[-1].end() for pauses in found if pauses), start + limit)
        pieces.append(sentence[start:cut].strip())
        start = cut
    return [piece for piece in (*pieces, sentence[start:].strip()) if piece]
