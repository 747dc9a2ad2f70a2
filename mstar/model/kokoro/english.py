"""Spells out what eSpeak NG would misread in English: money, times, years and titles."""

import re
from collections.abc import Callable

# The unit and its hundredth, each singular and plural.
_CURRENCIES = {
    "$": ("dollar", "dollars", "cent", "cents"),
    "£": ("pound", "pounds", "penny", "pence"),
    "€": ("euro", "euros", "cent", "cents"),
}
_SHORT_FORMS = {
    "Dr.": "Doctor",
    "Prof.": "Professor",
    "Jr.": "Junior",
    "Sr.": "Senior",
    "vs.": "versus",
    "e.g.": "for example",
    "i.e.": "that is",
}
_DECADES = [
    f"{stem}ties" for stem in ("twen", "thir", "for", "fif", "six", "seven", "eigh", "nine")
]


def _money(match: re.Match[str]) -> str:
    sign, whole, fraction, scale = match.groups()
    unit, units, cent, cents = _CURRENCIES[sign]
    if scale or (fraction and len(fraction) != 3):
        return f"{whole}{fraction or ''}{scale or ''} {units}"
    words = [f"{whole} {unit if whole == '1' else units}"]
    if hundredths := int(fraction[1:] if fraction else 0):
        words = words if whole != "0" else []
        words.append(f"{hundredths} {cent if hundredths == 1 else cents}")
    return " and ".join(words)


def _in_pairs(first: str, second: str, if_round: str) -> str:
    if second == "00":
        return f"{int(first)}{if_round}"
    return f"{int(first)} {'oh ' if second[0] == '0' else ''}{int(second)}"


_RULES: list[tuple[str, str | Callable[[re.Match[str]], str]]] = [
    (rf"\b(?:{'|'.join(map(re.escape, _SHORT_FORMS))})", lambda m: _SHORT_FORMS[m[0]]),
    # The dot of a title or an initial is no pause.
    (r"\b(Mr|Mrs|Ms|St|[A-HJ-Z])\.(?= \w)", r"\1"),
    (r"(?<![^\s(])[-−](?=[$£€]?\d)", "minus "),
    (r"(?<![^\s(])\.(?=\d)", "0."),
    # A range, unless it has the shape of a telephone number.
    (r"(?<![\d-])(?!\d{3}-\d{4})(\d{1,4})[-–](\d{1,4})(?![\d-])", r"\1 to \2"),
    (
        r"(?<![\w.,$£€])(1[1-9]|20(?!0))(\d\d)(?=s?\b(?![.,]\d|%))",
        lambda m: _in_pairs(m[1], m[2], " hundred"),
    ),
    (r"\b([2-9])0s\b", lambda m: _DECADES[int(m[1]) - 2]),
    (r"([$£€])(\d+(?:,\d{3})*)(\.\d+)?( (?:thousand|[mb]illion|trillion)\b)?", _money),
    (
        r"(?<![\w:])([01]?\d|2[0-3]):([0-5]\d)(?![\d:])(?=( ?[apAP]\.?[mM]\b)?)",
        lambda m: _in_pairs(m[1], m[2], "" if m[3] else " o'clock"),
    ),
]


def spell_out(text: str) -> str:
    for pattern, replacement in _RULES:
        text = re.sub(pattern, replacement, text)
    return text
