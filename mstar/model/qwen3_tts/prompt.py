"""From text to what the talker reads: a codec token and a text token at each position."""

from mstar.graph import NO_TOKEN, BadRequest, Tokenizer
from mstar.model.qwen3_tts.config import Config

_LANGUAGE_CODES = {
    "de": "german", "en": "english", "es": "spanish", "fr": "french", "it": "italian",
    "ja": "japanese", "ko": "korean", "pt": "portuguese", "ru": "russian", "zh": "chinese",
}  # fmt: skip


def opening(
    config: Config, tokenizer: Tokenizer, voice: str, language: str, instructions: str
) -> list[tuple[int, int]]:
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
