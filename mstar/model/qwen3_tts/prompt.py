"""From text to what the talker reads: a codec token and a text token at each position."""

from dataclasses import dataclass

from mstar.graph import NO_TOKEN, BadRequest, Tokenizer
from mstar.model.qwen3_tts.config import Config

_LANGUAGE_CODES = {
    "de": "german", "en": "english", "es": "spanish", "fr": "french", "it": "italian",
    "ja": "japanese", "ko": "korean", "pt": "portuguese", "ru": "russian", "zh": "chinese",
}  # fmt: skip

# Each position's codec token and text token.
Positions = list[tuple[int, int]]


@dataclass(frozen=True)
class Passage:
    """The prefill is `opening`, which all of a request's passages share, and then `body`."""

    opening: Positions
    body: Positions
    # The text tokens of the first steps. The later ones read padding.
    trailing: list[int]

    @property
    def prefill_tokens(self) -> int:
        return len(self.opening) + len(self.body)

    @property
    def text_tokens(self) -> int:
        return len(self.body) + len(self.trailing) - 1


def opening(
    config: Config, tokenizer: Tokenizer, voice: str, language: str, instructions: str
) -> Positions:
    """What every passage of a request starts with."""
    talker = config.talker_config
    turn = f"<|im_start|>user\n{tokenizer.escape(instructions)}<|im_end|>\n" if instructions else ""
    header = tokenizer.encode(f"{turn}<|im_start|>assistant\n")
    language_id = _language_id(config, voice, language)
    if language_id is None:
        tags = [talker.codec_nothink_id, talker.codec_think_bos_id]
    else:
        tags = [talker.codec_think_id, talker.codec_think_bos_id, language_id]
    tags.append(talker.codec_think_eos_id)
    if talker.spk_id:
        tags.append(talker.spk_id[voice])
    return [
        *((NO_TOKEN, token) for token in header),
        *((tag, config.tts_pad_token_id) for tag in tags),
        (talker.codec_pad_id, config.tts_bos_token_id),
    ]


def lay_out(config: Config, start: Positions, ids: list[int], text_first: bool) -> Passage:
    """The talker reads all the text before it speaks, or else one token with each frame."""
    text = [*ids, config.tts_eos_token_id]
    if not text_first:
        return Passage(start, [], text)
    padding = config.talker_config.codec_pad_id
    return Passage(start, [(padding, token) for token in text], [])


def _language_id(config: Config, voice: str, language: str) -> int | None:
    talker = config.talker_config
    names = ["auto", *sorted(name for name in talker.codec_language_id if "dialect" not in name)]
    name = _LANGUAGE_CODES.get(language.lower().partition("-")[0], language.lower())
    if name not in names:
        raise BadRequest(f"unknown language {language[:40]!r}; the choices are: {', '.join(names)}")
    dialect = (talker.spk_is_dialect or {}).get(voice)
    if isinstance(dialect, str) and name in ("auto", "chinese"):
        name = dialect
    return talker.codec_language_id.get(name)
