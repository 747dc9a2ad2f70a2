"""From text to the symbols that Kokoro was trained on: IPA, with one letter for each diphthong."""

import importlib.util
import re
import unicodedata
from pathlib import Path
from typing import Literal

import msgspec
import regex

from mstar.graph import BadRequest, StartupError
from mstar.media.allowance import spend
from mstar.model.common.batching import split_by_size
from mstar.model.kokoro.english import spell_out
from mstar.model.kokoro.espeak import Espeak

Language = Literal["en-us", "en-gb", "es", "fr", "hi", "it", "pt-br"]

PUNCTUATION = ';:,.!?—…"()“”'
_ESPEAK_VOICES = {"en-gb": "en"}

_TABLES = msgspec.yaml.decode(Path(__file__).with_name("phonemes.yaml").read_bytes())
_SYMBOLS = _TABLES["symbols"]
_SYMBOL_PATTERNS = {
    name: re.compile("|".join(map(re.escape, sorted(table, key=len, reverse=True))))
    for name, table in _SYMBOLS.items()
}

_PLAIN = str.maketrans("«»‘’–।॥[]{}。、「」", "“”''—..()().,“”", "¡¿`") | {ord("*"): " "}
_DASH = re.compile(r" -+ |--+")
_MARKUP = re.compile(r"(?<!\S)#+ |_+")
# Punctuation inside a word or a number, as in 3.14 or 10:30, is for eSpeak to read.
_PAUSE = re.compile(r"""((?:[\s;!?—…"()“”]|(?<!\w)(?!\.\d)[.,:]|[.,:](?!\w))+)""")
# eSpeak drops the end of a word, or of a phrase, that outgrows its buffers.
_LONG_WORD = re.compile(r"\d{24}(?=\d)|\S{60}(?=\S)")
_MAX_PHRASE, _LETTERS_PER_DIGIT = 400, 12
_PRONUNCIATION = re.compile(r"\[[^][]+\]\(/([^/]+)/\)")
_LANGUAGE_SWITCH = re.compile(r"\([^)]*\)")
# eSpeak would name each letter of these, or its number. A Greek letter alone is a symbol.
_OTHER_SCRIPT = regex.compile(
    r"\p{Greek}{2,}|(?:(?![\p{Latin}\p{Devanagari}\p{Greek}0-9])[\p{L}\p{Nd}]\p{M}*)+"
)
# Full-width forms, and the micro sign.
_VARIANTS = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)} | {0xB5: ord("μ")}
# eSpeak skips these operators, or names their shapes.
_OPERATOR = re.compile(r"(?<=\d) ?([*×÷<>−]|(?<= )-(?= [^=]{1,40}=)) ?(?=\d)")
_HAN_OR_KANA = re.compile("[\u3040-\u30ff\u3400-\u9fff\U00020000-\U0003ffff]")


def language_of(voice: str) -> Language:
    """Published names start with their language's letter. Any other name speaks American."""
    if re.match("[jz][fm]_", voice):
        raise BadRequest(
            f"voice {voice!r} speaks {'Japanese' if voice[0] == 'j' else 'Mandarin'}, for which "
            "this server reads no text; send 'phonemes', or set 'language' to another"
        )
    return _TABLES["by_initial"].get(voice[0], "en-us") if re.match(".[fm]_", voice) else "en-us"


def check_script(text: str, language: Language) -> None:
    """A word of Chinese or Japanese is romanized. A whole text would make no sense that way."""
    found = _HAN_OR_KANA.findall(text)
    if found and len(found) > 0.8 * sum(map(str.isalpha, text)):
        raise BadRequest(f"{found[0]!r} cannot be read in {language}; send 'phonemes' instead")


class Phonemizer:
    def __init__(self) -> None:
        self._espeak = Espeak()

    def warm_up(self) -> None:
        if not all(map(importlib.util.find_spec, ("espeakng_loader", "wetext"))):
            raise StartupError("Kokoro needs eSpeak NG and wetext: run 'mstar install kokoro'")
        spell_out("1")
        try:
            self._espeak.transcribe("en-us", ["warm"])
        except ChildProcessError:
            raise StartupError("eSpeak NG did not start; its own output says why") from None

    def __call__(self, sentence: str, language: Language) -> str:
        """In `sentence`, [word](/phonemes/) sets a pronunciation."""
        # Text and given phonemes alternate, and within text, phrases and pauses do.
        parts = _PRONUNCIATION.split(sentence)
        texts = [_phrases_and_pauses(_cleaned(text, language)) for text in parts[::2]]
        phrases = [phrase for text in texts for phrase in text[::2]]
        readings = []
        # Requests share eSpeak, so each has it for no more than the longest phrase at a time.
        for turn in split_by_size(phrases, len, _MAX_PHRASE):
            spend()
            try:
                readings += self._espeak.transcribe(_ESPEAK_VOICES.get(language, language), turn)
            except ChildProcessError:
                raise BadRequest(f"eSpeak NG failed to read {sentence[:80]!r}") from None
        read = iter(readings)
        for text in texts:
            text[::2] = [_in_kokoro_symbols(next(read), language) for _ in text[::2]]
        parts[::2] = ["".join(text) for text in texts]
        return " ".join("".join(parts).split())


def _cleaned(text: str, language: Language) -> str:
    # Control characters are commands to eSpeak.
    text = "".join(c for c in text if unicodedata.category(c) not in ("Cc", "Cf", "Cs"))
    text = unicodedata.normalize("NFC", _MARKUP.sub(" ", text)).replace("...", "…")
    text = _OTHER_SCRIPT.sub(_romanized, text.translate(_VARIANTS))
    if words := _TABLES["operators"].get(language):
        text = _OPERATOR.sub(lambda match: f" {words[match[1]]} ", text)
    else:
        # At either end may be the space beside a given pronunciation.
        text = f"{' ' * text.startswith(' ')}{spell_out(text)}{' ' * text.endswith(' ')}"
    return _LONG_WORD.sub(r"\g<0> ", _DASH.sub(" — ", text.translate(_PLAIN)))


def _romanized(word: regex.Match[str]) -> str:
    from anyascii import anyascii

    return anyascii(word[0])


def _phrases_and_pauses(text: str) -> list[str]:
    """eSpeak drops punctuation, which Kokoro needs, and so gets only what lies between."""
    first, *rest = _PAUSE.split(text)
    pieces = [first]
    for pause, word in zip(rest[::2], rest[1::2], strict=True):
        phrase = pieces[-1] + pause + word
        length = len(phrase) + _LETTERS_PER_DIGIT * sum(map(str.isdigit, phrase))
        # Words stay together where they can, as the sound of one depends on the next.
        if pause.isspace() and pieces[-1] and word and length < _MAX_PHRASE:
            pieces[-1] = phrase
        else:
            pieces += pause, word
    return pieces


def _in_kokoro_symbols(ipa: str, language: Language) -> str:
    name = language if language in _SYMBOLS else "other"
    ipa = _LANGUAGE_SWITCH.sub("", ipa).strip()
    return _SYMBOL_PATTERNS[name].sub(lambda match: _SYMBOLS[name][match[0]], ipa)
