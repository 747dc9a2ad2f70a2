"""What every model that speaks shares: its voices, and cutting text into sentences."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from mstar.config.strict import describe_unknown
from mstar.errors import BadRequest
from mstar.graph.request import Request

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
# The dot of these never ends a sentence.
_TITLE = re.compile(
    r"\b(?:Mr|Mrs|Ms|Dr|Prof|Mt|Capt|Lt|Sgt|Sra|Srta|Dra|Mme|Mlle|Dott|vs|cf|[eE]\.g|[iI]\.e)$"
)
# Nor does that of these, before a number or a small letter.
_SHORT_FORM = re.compile(
    r"\b(?:Jan|Feb|Mar|Apr|Ju[nl]|Aug|Sept?|Oct|Nov|Dec|Mon|Tues?|Wed|Thu|Thurs|Fri|Sat|Fig|Vol"
    r"|Ch|Sec|Eq|pp?|[aA]pprox|etc|al|Inc|Ltd|Co|Corp|Ave|Blvd|Rd|oz|lbs?|ft|tb?sp|[ap]\.m)$"
)
# That of these and of initials does so only before a word that is seldom part of a name.
_PART_OF_NAME = re.compile(
    r"(?<![^\s(\"“.])(?:St|Ft|Jr|Sr|Gen|Gov|Sen|Rep|Rev|Col|Dept|Ph\.D|[A-HJ-Z])$"
)
_LETTER_AS_LABEL = re.compile(r"(?i:vitamin|plan|option|type|grade|point|section|answer is) [A-Z]$")
_OPENING_WORD = re.compile(
    r"(?:I|It|He|She|We|You|They|The|This|That|These|Those|There|Then|An?|And|But|So|If|In|On|At"
    r"|For|As|My|Our|Your|His|Her|Its|What|When|Where|Why|Who|How|However|Now|Do|Is|Yes|No)\b(?!\.)"
)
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
