"""Kokoro's voices, and blends of them."""

import re

from mstar.graph import BadRequest, Checkpoint, Voices

_PUBLISHED = {
    "af": "alloy aoede bella heart jessica kore nicole nova river sarah sky",
    "am": "adam echo eric fenrir liam michael onyx puck santa",
    "bf": "alice emma isabella lily",
    "bm": "daniel fable george lewis",
    "ef": "dora",
    "em": "alex santa",
    "ff": "siwis",
    "hf": "alpha beta",
    "hm": "omega psi",
    "if": "sara",
    "im": "nicola",
    "jf": "alpha gongitsune nezumi tebukuro",
    "jm": "kumo",
    "pf": "dora",
    "pm": "alex santa",
    "zf": "xiaobei xiaoni xiaoxiao xiaoyi",
    "zm": "yunjian yunxi yunxia yunyang",
}
_DEFAULT = "af_heart"
_OPENAI = {
    "alloy": "af_alloy",
    "ash": "am_eric",
    "ballad": "bm_george",
    "cedar": "am_michael",
    "coral": "af_sarah",
    "echo": "am_echo",
    "fable": "bm_fable",
    "marin": "af_heart",
    "nova": "af_nova",
    "onyx": "am_onyx",
    "sage": "af_kore",
    "shimmer": "af_bella",
    "verse": "am_puck",
}
_TERM = re.compile(r"([^()]*[^() ]) *(?:\( *([0-9]{1,9}(?:\.[0-9]{0,20})?|\.[0-9]{1,20}) *\))?")


def find_voices(checkpoint: Checkpoint) -> Voices:
    """The files in voices/. Where there are none, as with made-up weights, the published names."""
    names = sorted(path.stem for path in checkpoint.folder.glob("voices/*.pt"))
    names = names or [f"{kind}_{n}" for kind, group in _PUBLISHED.items() for n in group.split()]
    return Voices(names, _DEFAULT if _DEFAULT in names else names[0], _OPENAI)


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
