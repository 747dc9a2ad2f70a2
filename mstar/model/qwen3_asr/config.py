"""A Qwen3-ASR checkpoint's config, in the makers' layout or in that of transformers."""

from typing import Any

from msgspec import Struct

from mstar.graph import Checkpoint, StartupError, check_log_mel, write_toy_tokenizer
from mstar.model.common.decoder.config import TINY, DecoderConfig
from mstar.model.common.qwen_audio.config import EncoderConfig


class Qwen3ASRConfig(Struct, kw_only=True):
    audio_config: EncoderConfig
    text_config: DecoderConfig
    audio_token_id: int
    # The makers nest their config, and name their weights, under "thinker".
    makers_layout: bool = False
    tie_word_embeddings: bool = True

    def __post_init__(self) -> None:
        self.text_config.tie_word_embeddings = self.tie_word_embeddings


def read_config(checkpoint: Checkpoint) -> Qwen3ASRConfig:
    outer = checkpoint.read("config.json", dict)
    given = outer.get("thinker_config", outer)
    if "classify_num" in given or "TokenClassification" in str(outer.get("architectures")):
        raise StartupError(f"{checkpoint.folder} is a forced aligner, which cannot transcribe")
    check_log_mel(checkpoint)
    if given is not outer:
        # Their M-RoPE has the same position on every axis here, which makes it plain RoPE.
        text = (given.get("text_config") or {}) | {"model_type": "qwen3"}
        given = {
            "model_type": "qwen3_asr",
            "audio_token_id": given.get("audio_token_id", 151676),
            "makers_layout": True,
            "text_config": text,
            "audio_config": (given.get("audio_config") or {}) | {"model_type": "qwen3_asr_encoder"},
            "tie_word_embeddings": text.get("tie_word_embeddings", False),
            "quantization_config": outer.get("quantization_config"),
        }
    return checkpoint.config(Qwen3ASRConfig, content=given)


_ENCODER_1_7B = EncoderConfig(
    d_model=1024,
    encoder_layers=24,
    encoder_attention_heads=16,
    encoder_ffn_dim=4096,
    output_dim=2048,
)
_DECODER_1_7B = {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 65536,
}
_TINY_ENCODER = EncoderConfig(
    d_model=128,
    encoder_layers=2,
    encoder_attention_heads=2,
    encoder_ffn_dim=192,
    output_dim=TINY["hidden_size"],
    downsample_hidden_size=8,
)
_SPECIAL_TOKENS = [
    "<|audio_start|>",
    "<|audio_pad|>",
    "<|audio_end|>",
    "<asr_text>",
    "<|im_start|>",
    "<|endoftext|>",
    "<|im_end|>",
]


def write_configs(checkpoint: Checkpoint, tiny: bool) -> None:
    """The published sizes are those of the 1.7B model."""
    encoder, sizes = (_TINY_ENCODER, TINY) if tiny else (_ENCODER_1_7B, _DECODER_1_7B)
    vocab_size = sizes["vocab_size"]
    ids = {name: id_ for id_, name in enumerate(_SPECIAL_TOKENS, vocab_size - len(_SPECIAL_TOKENS))}
    rope = {"rope_type": "default", "rope_theta": 1_000_000}
    config: dict[str, Any] = {
        "model_type": "qwen3_asr",
        "audio_config": encoder,
        "text_config": sizes | {"model_type": "qwen3", "rope_parameters": rope},
        "audio_token_id": ids["<|audio_pad|>"],
        "eos_token_id": [ids["<|endoftext|>"], ids["<|im_end|>"]],
        "pad_token_id": ids["<|im_end|>"],
        "tie_word_embeddings": True,
    }
    checkpoint.write("config.json", config)
    write_toy_tokenizer(checkpoint, vocab_size, _SPECIAL_TOKENS)
