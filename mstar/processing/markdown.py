"""Markdown, as a chat model writes it, reduced to the words that a person would read aloud."""

import html.entities
import unicodedata
from collections.abc import Iterator, Sequence

import regex
from markdown_it import MarkdownIt
from markdown_it.token import Token


class _Parser(MarkdownIt):
    """No link is followed, so any target will do as it was written."""

    def validateLink(self, url: str) -> bool:
        return True

    def normalizeLink(self, url: str) -> str:
        return url


# These rules lose words: "[Ann]: Hello" defines a link, and a table drops a row's extra cells.
# Indented text is seldom code. HTML stays text, since Orpheus acts on tags such as <laugh>.
_PARSER = _Parser("js-default", {"maxNesting": 32}).disable(["reference", "table", "code"])

_HTML_BREAK = regex.compile(r"</?(?:br|p|div|li|[ou]l|h[1-6]|tr|details|summary) ?/?>")
_HTML_STYLE = regex.compile(
    r"</?(?:[abiu]|em|strong|su[bp]|span|code|kbd|mark)(?: \w+=[^<>]{0,500})?>"
)
_FORMULA = regex.compile(
    r"\$\$([^$]{1,500})\$\$|\\\((.{1,500}?)\\\)|\\\[(?=\s|[^]]{0,500}[\\=])([^$]{1,500}?)\\\]"
    r"|(?<![\w$])\$([a-zA-Z]|(?=[^$\n]{0,200}[\\^=])[^\s$][^$\n]{0,200}(?<=\S))\$(?!\w)"
)
_FRACTION = regex.compile(r"\\[dt]?frac\{([^{}]*)\}\{([^{}]*)\}")
# HTML names most other symbols as LaTeX does.
_LATEX = {"cdot": "×", "neq": "≠", "infty": "∞", "to": "→", "circ": "°"}
_LATEX |= dict.fromkeys(("text", "mathrm", "mathbf", "boxed", "left", "right", "quad"), "")
# The stars of 2*3*4 would mark emphasis, so they pass the parser as another character.
_PRODUCT = regex.compile(
    r"(?<=[a-zA-Z\d)])\*(?=[a-zA-Z\d(])|(?<=\d)\*\*(?=\d)|(?<=\S )\*\*?(?= \S)"
)
_OPERATOR = "\N{ASTERISK OPERATOR}"
# A client that sends one sentence at a time leaves marks without their partners.
_NOT_READ = regex.compile(
    r"(?<!\d ?)\*|\*(?! ?\d)|`|~~+|\bhttps?://|^\[[ xX]\] |^[•◦▪‣]|\[\^\w{1,20}\]"
)
_EMOJI = regex.compile(
    r"(?:(?!©)[\p{Extended_Pictographic}\p{Emoji_Modifier}\p{Regional_Indicator}✓✗]"
    r"[\u200d\U000e0020-\U000e007f]?)+"
)
_EMOJI_STYLE = dict.fromkeys([0xFE0E, 0xFE0F, 0x20E3])
_TABLE_ROW = regex.compile(r"^\s*\||\s\|\s")
_PHONEMES = regex.compile(r"/[^/]+/")
# A line that is at least this long may have been wrapped in the middle of a sentence.
_WRAPPED = 40


def strip_markdown(text: str, *, keep_phonemes: bool = False) -> str:
    """Each heading, item, row and line becomes a paragraph. Empty if there is nothing to say.

    `keep_phonemes` leaves links of the form [word](/phonemes/) as they are.
    """
    text = _HTML_STYLE.sub("", _HTML_BREAK.sub("\n", text.translate(_EMOJI_STYLE)))
    text = _PRODUCT.sub(lambda stars: _OPERATOR * len(stars[0]), _FORMULA.sub(_formula, text))
    paragraphs, number = [], ""
    tokens = _PARSER.parse(text)
    for index, token in enumerate(tokens):
        if token.type in ("list_item_open", "list_item_close"):
            # What is left over here is an item with nothing but its number, such as "42."
            paragraphs.append(number)
            number = f"{token.info}. " if token.info else ""
        elif token.type in ("inline", "fence"):
            content = "".join(_inline(token.children or [], keep_phonemes))
            lines = _lines(content if token.type == "inline" else f"{token.info}\n{token.content}")
            if token.type == "fence" and len(token.info.split()) == 1 and token.content:
                del lines[0]
            is_prose = token.level == 1 and tokens[index - 1].type == "paragraph_open"
            closed = len(lines) - is_prose
            lines[:closed] = map(_with_full_stop, lines[:closed])
            paragraphs.append(number + "\n\n".join(filter(_has_words, lines)))
            number = ""
    return "\n\n".join(filter(_has_words, paragraphs)).replace(_OPERATOR, "*").strip()


def _formula(match: regex.Match[str]) -> str:
    def symbol(command: regex.Match[str]) -> str:
        name = command[1]
        return f" {_LATEX.get(name, html.entities.html5.get(f'{name};', name))} "

    latex = _FRACTION.sub(r" \1/\2 ", "".join(filter(None, match.groups())))
    plain = regex.sub(r"[{}_]|\\[,;! \\]", " ", regex.sub(r"\\([a-zA-Z]+)", symbol, latex))
    return " ".join(plain.split())


def _inline(tokens: Sequence[Token], keep_phonemes: bool) -> Iterator[str]:
    closing = ""
    for token in tokens:
        target = str(token.attrs.get("href", ""))
        if keep_phonemes and _PHONEMES.fullmatch(target):
            closing = f"]({target})"
            yield "["
        elif token.type == "link_close":
            yield closing
            closing = ""
        elif token.type in ("softbreak", "hardbreak"):
            yield "\n"
        else:
            yield token.content


def _lines(text: str) -> list[str]:
    lines: list[str] = []
    continues = False
    for written in text.split("\n"):
        is_row = bool(_TABLE_ROW.search(written))
        line = _row(written) if is_row else _tidied(written)
        if continues and not is_row and (line[:1].islower() or lines[-1].endswith(",")):
            lines[-1] += f" {line}"
        else:
            lines.append(line)
        continues = not is_row and (len(line) >= _WRAPPED or line.endswith(","))
    return lines


def _row(line: str) -> str:
    # An emoji that fills a cell, as a tick does, is that cell's meaning.
    cells = (_tidied(cell) or cell.strip() for cell in line.split("|"))
    return _with_full_stop(", ".join(cell for cell in cells if cell.strip("-:*")))


def _tidied(line: str) -> str:
    line = " ".join(_NOT_READ.sub("", _EMOJI.sub("\0", line).strip()).split())
    return regex.sub(r"(?: ?\0)+([.,!?]| ?)", lambda after: after[1] or " ", line).strip()


def _with_full_stop(line: str) -> str:
    if not line[-1:].isalnum():
        return line
    return line + ("。" if unicodedata.east_asian_width(line[-1]) == "W" else ".")


def _has_words(text: str) -> bool:
    return any(map(str.isalnum, text))
