"""The configs of a Qwen3-TTS checkpoint, and those that stand in for them."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from mstar.graph import Checkpoint, StartupError, write_toy_tokenizer
from mstar.model.common.codec.config import CodecConfig
from mstar.model.common.talker.config import TalkerConfig

CODEC_FOLDER = "speech_tokenizer"

_Positive = Annotated[int, Meta(ge=1)]


class Config(Struct, kw_only=True):
    talker_config: TalkerConfig
    tts_model_type: str
    tts_model_size: str
    tts_pad_token_id: int
    tts_bos_token_id: int
    tts_eos_token_id: int

    def __post_init__(self) -> None:
        if self.tts_model_type not in ("custom_voice", "voice_design"):
            raise StartupError(
                f"this Qwen3-TTS checkpoint is of type {self.tts_model_type!r}; voice cloning is "
                "not supported, so use a CustomVoice or VoiceDesign checkpoint"
            )

    @property
    def takes_instructions(self) -> bool:
        return self.tts_model_size != "0b6"


class GenerationConfig(Struct, kw_only=True):
    do_sample: bool = True
    temperature: float = 0.9
    top_k: int = 50
    top_p: float = 1.0
    repetition_penalty: float = 1.05
    subtalker_dosample: bool = True
    subtalker_temperature: float = 0.9
    subtalker_top_k: int = 50
    subtalker_top_p: float = 1.0
    max_new_tokens: _Positive = 2048


class CodecFile(Struct, kw_only=True):
    decoder_config: CodecConfig
    output_sample_rate: int = 24_000


_CODEC_IDS = {
    "codec_pad_id": 2148,
    "codec_bos_id": 2149,
    "codec_eos_token_id": 2150,
    "codec_think_id": 2154,
    "codec_nothink_id": 2155,
    "codec_think_bos_id": 2156,
    "codec_think_eos_id": 2157,
    "codec_language_id": {
        "chinese": 2055, "english": 2050, "french": 2061, "german": 2053, "italian": 2070,
        "japanese": 2058, "korean": 2064, "portuguese": 2071, "russian": 2069, "spanish": 2054,
        "beijing_dialect": 2074, "sichuan_dialect": 2062,
    },
    "spk_id": {
        "aiden": 2861, "dylan": 2878, "eric": 2875, "ono_anna": 2873, "ryan": 3061,
        "serena": 3066, "sohee": 2864, "uncle_fu": 3010, "vivian": 3065,
    },
    "spk_is_dialect": {"dylan": "beijing_dialect", "eric": "sichuan_dialect"},
}  # fmt: skip
_TOY_TOKENS = ("<tts_pad>", "<tts_bos>", "<tts_eos>", "assistant", "<|im_start|>", "<|im_end|>")


def _transformer(
    layers: int, width: int, heads: int, kv: int, dim: int, mlp: int
) -> dict[str, Any]:
    return {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "num_attention_heads": heads,
        "num_key_value_heads": kv,
        "head_dim": dim,
        "intermediate_size": mlp,
    }


def write_configs(checkpoint: Checkpoint, tiny: bool) -> None:
    """The sizes of the 0.6B model, or tiny ones with the 1.7B's features."""
    if tiny:
        groups, words = 4, 512
        talker = _transformer(2, 48, 4, 2, 64, 64) | {"text_hidden_size": 40}
        predictor = _transformer(2, 32, 4, 2, 16, 48)
        codec = _transformer(2, 24, 4, 2, 16, 32)
        codec |= {"codebook_dim": 16, "latent_dim": 32, "decoder_dim": 64, "sliding_window": 6}
    else:
        groups, words = 16, 151_936
        talker = _transformer(28, 1024, 16, 8, 128, 3072) | {"text_hidden_size": 2048}
        predictor = _transformer(5, 1024, 16, 8, 128, 3072)
        codec = _transformer(8, 512, 16, 16, 64, 1024)
        codec |= {"codebook_dim": 512, "latent_dim": 1024, "decoder_dim": 1536}
        codec |= {"sliding_window": 72}
    shared = {"num_code_groups": groups, "rope_theta": 1_000_000}
    talker |= shared | _CODEC_IDS | {"vocab_size": 3072, "text_vocab_size": words}
    talker["code_predictor_config"] = predictor | shared | {"vocab_size": 2048}
    codec |= {"codebook_size": 2048, "num_quantizers": groups}
    codec |= {"upsampling_ratios": [2, 2], "upsample_rates": [8, 5, 4, 3]}
    first = words - len(_TOY_TOKENS)
    config = {
        "model_type": "qwen3_tts",
        "tts_model_type": "custom_voice",
        "tts_model_size": "tiny" if tiny else "0b6",
        "tts_pad_token_id": first,
        "tts_bos_token_id": first + 1,
        "tts_eos_token_id": first + 2,
        "talker_config": talker,
    }
    checkpoint.write("config.json", config)
    # Random weights seldom draw the end code.
    checkpoint.write("generation_config.json", {"max_new_tokens": 25 if tiny else 8192})
    checkpoint.write(f"{CODEC_FOLDER}/config.json", {"decoder_config": codec})
    write_toy_tokenizer(checkpoint, words, _TOY_TOKENS)
