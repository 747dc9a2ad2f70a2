"""The dense decoders, which differ only in their configs."""

from typing import Any, ClassVar

from mstar.model.common.decoder.model import DecoderModel


class Llama(DecoderModel):
    default_weights = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Qwen2(Llama):
    default_weights = "Qwen/Qwen2.5-0.5B-Instruct"
    model_type = "qwen2"
    published_sizes: ClassVar[dict[str, Any]] = {
        "vocab_size": 151936,
        "hidden_size": 896,
        "intermediate_size": 4864,
        "num_hidden_layers": 24,
        "num_attention_heads": 14,
        "num_key_value_heads": 2,
        "max_position_embeddings": 32768,
        "rope_theta": 1_000_000,
        "tie_word_embeddings": True,
    }


class Qwen3(Llama):
    default_weights = "Qwen/Qwen3-0.6B"
    model_type = "qwen3"
    published_sizes: ClassVar[dict[str, Any]] = {
        "vocab_size": 151936,
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 40960,
        "rope_theta": 1_000_000,
        "tie_word_embeddings": True,
    }
