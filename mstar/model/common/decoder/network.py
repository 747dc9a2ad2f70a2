"""The decoder. Qwen2 adds biases to q, k and v; Qwen3 adds norms on q and k."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

from msgspec import structs
from torch import Tensor, nn

from mstar.layers import (
    Batch,
    Embedding,
    FusedLinear,
    Linear,
    OutputHead,
    PagedAttention,
    RMSNorm,
    Rotary,
    Rotation,
    TokenModule,
    Weights,
    allow_lora,
    mark_as_decoder,
    mixes_adapters,
)
from mstar.model.common.decoder.config import DecoderConfig


class SelfAttention(nn.Module):
    def __init__(
        self, config: DecoderConfig, layer: int, norm: type[RMSNorm], gated: bool = False
    ) -> None:
        """With `gated`, `q_proj` also gives a gate for each output, which a subclass applies."""
        super().__init__()
        self.layer, self.head_dim = layer, config.head_size
        queries, keys = config.num_attention_heads * self.head_dim, config.kv_heads * self.head_dim
        self.qkv = FusedLinear(
            config.hidden_size,
            {"q_proj": 2 * queries if gated else queries, "k_proj": keys, "v_proj": keys},
            bias=config.attention_bias or config.model_type == "qwen2",
            split_unit=self.head_dim,
        )
        self.o_proj = Linear(queries, config.hidden_size, config.attention_bias, split="inputs")
        self.head_norms = None
        if config.qk_norm or config.model_type.startswith("qwen3"):
            self.q_norm = norm(self.head_dim, config.rms_norm_eps)
            self.k_norm = norm(self.head_dim, config.rms_norm_eps)
            self.head_norms = (self.q_norm, self.k_norm)

    def forward(self, x: Tensor, attention: PagedAttention, rotation: Rotation) -> Tensor:
        q, k, v = self.qkv.heads(x, self.head_dim)
        return self.o_proj(attention(self.layer, q, k, v, rotation, self.head_norms))


class GatedMLP(nn.Module):
    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        width, inner = config.hidden_size, config.intermediate_size
        self.gate_up = FusedLinear(
            width, {"gate_proj": inner, "up_proj": inner}, config.mlp_bias, split_unit=1
        )
        self.down_proj = Linear(inner, width, config.mlp_bias, split="inputs")
        # Most of a prompt's arithmetic is here, so attention's projections are spared the error.
        self.gate_up.quantizes_inputs = self.down_proj.quantizes_inputs = True

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self.gate_up.swiglu(x))


class DecoderLayer(nn.Module):
    def __init__(
        self, config: DecoderConfig, attention: nn.Module, mlp: nn.Module, norm: type[RMSNorm]
    ) -> None:
        super().__init__()
        self.input_layernorm = norm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = attention
        self.post_attention_layernorm = norm(config.hidden_size, config.rms_norm_eps)
        self.mlp = mlp

    def forward(
        self, x: Tensor, residual: Tensor | None, attention: Any, rotation: Rotation
    ) -> tuple[Tensor, Tensor]:
        x, residual = self.input_layernorm(x, residual)
        x, residual = self.post_attention_layernorm(
            self.self_attn(x, attention, rotation), residual
        )
        return self.mlp(x), residual


class Transformer(nn.Module):
    """The layers and the last norm, on embeddings that the caller makes."""

    norm_type: ClassVar[type[RMSNorm]] = RMSNorm

    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            self.build_layer(config, n) for n in range(config.num_hidden_layers)
        )
        mark_as_decoder(self.layers)
        self.norm = self.norm_type(config.hidden_size, config.rms_norm_eps)
        self.rotary = Rotary(config.head_size, config.rope)

    def build_layer(self, config: Any, layer: int) -> nn.Module:
        attention, mlp = self.build_attention(config, layer), self.build_mlp(config, layer)
        return DecoderLayer(config, attention, mlp, self.norm_type)

    def build_attention(self, config: Any, layer: int) -> nn.Module:
        return SelfAttention(config, layer, self.norm_type)

    def build_mlp(self, config: Any, layer: int) -> nn.Module:
        return GatedMLP(config)

    def run_layers(self, x: Tensor, attention: Any, rotation: Rotation) -> Tensor:
        residual = None
        for layer in self.layers:
            x, residual = layer(x, residual, attention, rotation)
        return self.norm(x, residual)[0]


class Decoder(Transformer, TokenModule):
    def __init__(self, config: DecoderConfig) -> None:
        super().__init__(config)
        self.embed_tokens = Embedding(config.vocab_size, config.hidden_size)
        self.lm_head = self.build_head(config)
        allow_lora(self.embed_tokens)

    @classmethod
    def load(
        cls,
        config: DecoderConfig,
        weights: Weights,
        body: str = "model.",
        head: str = "lm_head.",
        ignore: tuple[str, ...] = (),
        rename: Mapping[str, str] = {},
        **options: Any,
    ) -> Self:
        """`body` and `head` are the prefixes of its weights. `options` go to `__init__`."""
        # It is untied if the checkpoint stores a head that differs from the embedding.
        keys = f"{body}embed_tokens.weight", f"{head}weight"
        tied = config.tie_word_embeddings and weights.tie(*keys)
        decoder = cls(structs.replace(config, tie_word_embeddings=tied), **options)
        return weights.load(decoder, {**rename, "^": body, f"^{body}lm_head.": head}, ignore)

    def build_head(self, config: DecoderConfig) -> nn.Module:
        tied_to = self.embed_tokens if config.tie_word_embeddings else None
        return OutputHead(config.vocab_size, config.hidden_size, tied_to)

    @mixes_adapters
    def forward(self, batch: Batch) -> Tensor:
        return self.transform(
            batch.splice(self.embed_tokens(batch.tokens)), batch.attention("attn")
        )

    def transform(self, x: Tensor, attention: PagedAttention) -> Tensor:
        sequence, rotation = attention.sequence, self.rotary(attention.positions)
        hidden = self.run_layers(sequence.split_tokens(x), attention, rotation)
        return sequence.join_tokens(hidden, len(x))

    def logits(self, hidden: Tensor) -> Tensor:
        return self.lm_head(hidden)
