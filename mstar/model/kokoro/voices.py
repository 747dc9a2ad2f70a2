"""Kokoro's voices, and blends of them."""

import re
from pathlib import Path

import msgspec

from mstar.graph import BadRequest, Checkpoint, Voices

_VOICES = msgspec.yaml.decode(Path(__file__).with_name("voices.yaml").read_bytes())
_TERM = re.compile(r"([^()]*[^() ]) *(?:\( *([0-9]{1,9}(?:\.[0-9]{0,20})?|\.[0-9]{1,20}) *\))?")


def find_voices(checkpoint: Checkpoint) -> Voices:
    """The files in voices/. Where there are none, as with made-up weights, the published names."""
    names = sorted(path.stem for path in checkpoint.folder.glob("voices/*.pt"))
    names, default = names or _VOICES["published"], _VOICES["default"]
    return Voices(names, default if default in names else names[0], _VOICES["aliases"])


def parse_blend(voices: Voices, text: str | None) -> dict[str, float]:
    """Each voice's share in "a", "a+b" or "a(2)+b(1)", in the order given. A comma is a plus."""
    if text is None or text in voices.names:
        return {voices.resolve(text): 1.0}
    weights: dict[str, float] = {}
    for term in re.split("[+,]", text):
        if not (parts := _TERM.fullmatch(term.strip())):
            raise BadRequest(
                f"voice {text[:80]!r} is neither a name nor a blend such as 'a+b' or 'a(2)+b(0.5)'"
            )
        name = voices.resolve(parts[1])
        weights[name] = weights.get(name, 0) + float(parts[2] or 1)
    if not (total := sum(weights.values())):
        raise BadRequest(f"the weights of voice {text[:80]!r} add up to zero")
    return {name: weight / total for name, weight in weights.items() if weight}
