"""Text normalization for English: figures, symbols and abbreviations become words.

wetext reads the figures. It gets nothing else, since it turns "Sat down" into "Saturday down" and
fails on symbols that it does not know. The rules here rewrite first what it would misread.
"""

import calendar
import functools
import re
from collections.abc import Callable
from pathlib import Path

import msgspec

from mstar.media.allowance import spend

_WORDS = msgspec.yaml.decode(Path(__file__).with_name("english.yaml").read_bytes())
_CURRENCIES, _UNITS, _SYMBOLS = _WORDS["currencies"], _WORDS["units"], _WORDS["symbols"]
_TITLES, _SHORT_FORMS = _WORDS["titles"], _WORDS["short_forms"]
_BEFORE_NUMBERS = _WORDS["before_numbers"]
_SCALES = {"k": "thousand", "m": "million", "b": "billion", "t": "trillion"}
_PREFIXES = {"": "", "k": "kilo", "c": "centi"}
_DENOMINATORS = {str(number) for number in (*range(2, 11), 16, 32, 64, 100)}
_ORDER = {"<": "less than", ">": "greater than"}
_DECADES = {"2000s": "two thousands", "00": "hundreds", "10": "tens"}
_MONTH = "|".join([*calendar.month_name[1:], *calendar.month_abbr[1:]])
# What makes "30s" an age or a decade.
_AGE = r"(?i:\b(?:the|my|your|his|her|our|their|early|mid|late|and)[ -]|['’])"
_DAY = r"(3[01]|[012]?\d)(?:st|nd|rd|th)?\b"
_SIGN = f"[{''.join(_CURRENCIES)}]"
_NUMBER = r"\d{1,15}(?:,\d{3}){0,5}(?:\.\d{1,15})?"
_SCALE = r"(?: (?:thousand|[mb]illion|trillion)|(?i:k|mm?|[mbt]n|b|t))\b"
_AMOUNT = rf"({_NUMBER})({_SCALE})?"
_TO = r"(?:[-–]| [-–] (?=\D\d))(?!.{0,40}=)"
_END = r"\d[\d.,:]{0,15}(?<=\d)"
# 500-1000 is a range.
_TELEPHONE = (
    r"(?<![\d-])(?:(?:1[ -])?(?:\(\d{3}\) ?|\d{3}[ .-])\d{3}[ .-]\d{4}"
    r"|\d{3}-(?![1-9]\d[05]0)\d{4})(?![\d-])"
)
_IS_SUM = re.compile(r"[=+*×÷^]|\b(?:equals|calculate|what is|what's)\b", re.IGNORECASE)
# A figure, with the word after it that may be its unit. Longer ones are left to eSpeak.
_FIGURE = re.compile(
    r"(?<![\w.,])\d(?:[\d/-]|[.,:](?=\d)){0,19}(?<=\d)(?![.,:]?\d)(?: \d/\d\d?\b)?"
    r"(?:%|°[CF]?| ?°?[a-zA-Z]{1,9}(?:/[hs])?(?![\w'’]))?(?!\w)",
    re.ASCII,
)


def _any_of(table: dict[str, str]) -> str:
    return "|".join(map(re.escape, table))


def _scaled(number: str, scale: str | None) -> str:
    # A comma keeps four digits from being read as a year.
    number = re.sub(r"^(\d)(\d{3})\b", r"\1,\2", number)
    if not scale:
        return number
    return number + (scale if scale[0] == " " else f" {_SCALES[scale[0].lower()]}")


def _money(match: re.Match[str]) -> str:
    sign, number, scale, upper, upper_scale, per = match.groups()
    unit, units, cent, cents = _CURRENCIES[sign]
    whole, _, fraction = _scaled(number, None).partition(".")
    if upper:
        words = f"{_scaled(number, scale)} to {_scaled(upper, upper_scale)} {units}"
    elif scale or len(fraction) not in (0, 2):
        words = f"{_scaled(number, scale)} {units}"
    else:
        words = f"{whole} {unit if whole == '1' else units}"
        if hundredths := int(fraction or 0):
            words = f"{words} and " if whole != "0" else ""
            words += f"{hundredths} {cent if hundredths == 1 else cents}"
    return f" {words}{' per ' if per else ''}"


def _ordinal(day: str) -> str:
    ending = {"1": "st", "2": "nd", "3": "rd"}.get(day[-1], "th")
    return f"{int(day)}{'th' if 10 < int(day) < 14 else ending}"


def _date(match: re.Match[str]) -> str:
    days = map(_ordinal, filter(None, match.groups()[1:]))
    return f"{_BEFORE_NUMBERS[match[1][:3]]} {' to '.join(days)}"


def _is_sum(match: re.Match[str]) -> bool:
    return bool(_IS_SUM.search(match.string, max(0, match.start() - 80), match.end() + 80))


def _dash(match: re.Match[str]) -> str:
    left, dash, right = match.groups()
    falls = dash[0] == " " and left.isdigit() and right.isdigit() and int(left) > int(right)
    return f"{left} {'minus' if falls or _is_sum(match) else 'to'} "


def _slash(match: re.Match[str]) -> str:
    above, slash, below = match.groups()
    if slash == "/" and above.isdigit() and below in _DENOMINATORS and int(above) < int(below):
        return match[0]
    if slash != "/" or _is_sum(match):
        return f"{match[1]} divided by {match[3]}"
    return "24 7" if match[0] == "24/7" else f"{match[1]} slash {match[3]}"


_Replacement = str | Callable[[re.Match[str]], str]
_WORD_RULES: list[tuple[str, _Replacement]] = [
    (r"(\d [A-Z]\w{1,30}) St(?=\.)", r"\1 Street"),
    (rf"\b({_any_of(_TITLES)})\.(?= [A-Z])", lambda m: _TITLES[m[1]]),
    (rf"\b({_any_of(_SHORT_FORMS)})(?=\.)", lambda m: _SHORT_FORMS[m[1]]),
    (rf"(?<![\w.])({_any_of(_BEFORE_NUMBERS)})\. ?(?=\d)", lambda m: f"{_BEFORE_NUMBERS[m[1]]} "),
    # The text is one sentence, so these dots belong to abbreviations and are no pause.
    (r"(?<=[a-zA-Z])\.(?= \w|,)", ""),
    (r"(?<=[\w)])( ?)(\*\*|\^)\1(?=[\w(-])", r" ^ "),
]
_FIGURE_RULES: list[tuple[str, _Replacement]] = [
    # Signs and marks before a figure.
    (rf"(?<![^\s(=])-(?={_SIGN}?\.?\d)", "minus "),
    (r"(?<![^\s($£€])\.(?=\d)", "0."),
    (r"(?<!\w)#(?=\d)", "number "),
    (rf"(?<!\w)~ ?(?={_SIGN}?\d)", "about "),
    (r"(?<=\d)~(?=\d)", " to "),
    (r"(?<=\d) ?(?=[¼-¾⅓-⅞])", " and "),
    # Money.
    (rf"(?<![\w.,])({_NUMBER}) ?({_SIGN})(?! ?\d)", r"\2\1"),
    (rf"({_SIGN}) ?{_AMOUNT}(?:{_TO}\1?{_AMOUNT})?(?!\d)(/(?=[a-z]))?", _money),
    (rf"(?<![\w.,])({_NUMBER})(M|B|bn)\b", lambda m: _scaled(m[1], m[2])),
    # Dates, versions and telephone numbers.
    (r"(?<=-\d\d)T(?=\d\d:)", " at "),
    (rf"\b({_MONTH}) {_DAY}(?:[-–]{_DAY})?(?![:%]|[.,]\d)", _date),
    (r"(?<![\d.])\d{1,4}(?:\.\d{1,4}){2}(?!\.?\d)", lambda m: m[0].replace(".", " point ")),
    (_TELEPHONE, lambda m: ", ".join(map(" ".join, re.findall(r"\d+", m[0])))),
    (r"(?<![\w.,:/-])0\d+\b(?![.,:/-]\d)", lambda m: " ".join(m[0])),
    # Ranges, fractions and sizes.
    (rf"(?<![\w.,:-])({_END}(?:%|[ap]m)?)([-–]| [-–] )(?=({_END})(?![\d-]))", _dash),
    (rf"(?<![\w.,/])({_NUMBER})(/| / )({_NUMBER})(?![\w/]|\.\d)", _slash),
    (r"(?<![\d/])\d\d?/\d\d?/\d\d(?![\d/])", lambda m: m[0].replace("/", " ")),
    (r"(?<=\d{3}) ?x ?(?=\d{3})", lambda m: " times " if _is_sum(m) else " by "),
    (r"(?<=\d)( ?)x\1(?=\d)(?<!\b0x)", " times "),
    (r"\b(\d)['’] ?(\d\d?)[\"”]", r"\1 foot \2"),
    (r"\b(\d{1,9})e(-?)(\d{1,3})\b", lambda m: f"{m[1]} times 10 ^ {'minus ' * len(m[2])}{m[3]}"),
    # Units. To wetext, m is minutes.
    (r"(?<=\d) ?m/s\b", " meters per second"),
    (r"(?<=\d) ?([kc]?)m²", lambda m: f" square {_PREFIXES[m[1]]}meters"),
    (r"\b(\d\d?)h ?(\d\d?)m\b", r"\1 h \2 min"),
    (r"(?<=\d)m\b", " M"),
    (
        r"\b(10|100|1,?000)s(?= of\b)",
        lambda m: ("tens", "hundreds", "thousands")[m[1].count("0") - 1],
    ),
    (rf"({_AGE})?(?<![\w.])([2-9]0)s\b", lambda m: m[0] if m[1] else f"{m[2]} seconds"),
    (
        rf"(?<![\w.,])({_NUMBER}) ?({_any_of(_UNITS)})\b(?!-)",
        lambda m: f"{m[1]} {_UNITS[m[2]]}{'s' * (m[1] != '1')}",
    ),
    (r"(?<=\d )([ap])\.m\b", r"\1m"),
    # Years. To wetext, any four digits are one, and "1990s" is seconds.
    (
        r"\b(1[1-9]|20)(\d0)s\b",
        lambda m: _DECADES.get(m[0], f"{m[1]} {_DECADES.get(m[2], m[2] + 's')}"),
    ),
    (r"(?<![\w.,/-])(1[1-9])0([1-9])\b(?![.,]\d|[/%-]| [kcm]?[gm]\b)", r"\1 oh \2"),
    (r"(?<![\w.,/-])(?!1[1-9]|20)([1-9])(\d{3})\b(?![/-])", r"\1,\2"),
]
_SYMBOL_RULES: list[tuple[str, _Replacement]] = [
    (r"(?<=[\w)]) - +(?=[\w(])", lambda m: " minus " if "=" in m.string else m[0]),
    (_any_of(_SYMBOLS), lambda m: f" {_SYMBOLS[m[0]]} "),
    # Between words, as in "Settings > General", these compare nothing.
    (r"(?:(?<=[\d)%])|(?<=\b\w))( ?)([<>])\1(?=[\w(])", lambda m: f" is {_ORDER[m[2]]} "),
    (r"([<>]) ?(?=\d)", lambda m: f" {_ORDER[m[1]]} "),
    (r" > ", ", "),
    (r"(?<=[\w)]) ?\* ?(?=[\w(])", " times "),
    (r" \^ +2\b(?!\.\d)", " squared"),
    (r" \^ ", " to the power of "),
]


def spell_out(sentence: str) -> str:
    has_figures = re.search(r"\d", sentence)
    for pattern, replacement in (
        _WORD_RULES + (_FIGURE_RULES if has_figures else []) + _SYMBOL_RULES
    ):
        sentence = re.sub(pattern, replacement, sentence)
    return " ".join(_FIGURE.sub(lambda figure: _read_figure(figure[0]), sentence).split())


@functools.lru_cache(4096)
def _read_figure(figure: str) -> str:
    import wetext

    spend()
    try:
        words: str = wetext.normalize(figure, lang="en")
    except AssertionError:
        # Its grammar has no reading for this, but eSpeak reads any digits.
        return figure
    # eSpeak would read AM as a word.
    words = words.replace(" AM", " A-M")
    # wetext leaves out the "one" of 1,000 to 1,999.
    return f"one {words}" if words.startswith("thousand") else words or figure
