"""The model names languages in English. Clients use ISO 639 codes."""

from pathlib import Path

import msgspec

from mstar.graph import BadRequest

NAMES = msgspec.yaml.decode(Path(__file__).with_name("languages.yaml").read_bytes())
WITHOUT_SPACES = frozenset({"ja", "yue", "zh"})
# "tl" is the only two-letter code for Filipino, and what Whisper's clients send.
_CODES = {name.lower(): code for code, name in NAMES.items()} | {"tl": "fil"}


def requested_code(language: str) -> str:
    """From a code, a tag such as "pt-BR", or a name."""
    given = language.lower().replace("_", "-").partition("-")[0]
    if (code := _CODES.get(given, given)) not in NAMES:
        raise BadRequest(f"language {language[:40]!r} is not one of {', '.join(NAMES)}")
    return code


def detected_code(name: str) -> str | None:
    """The model says "None" where nobody speaks."""
    return _CODES.get(name.strip().lower())
