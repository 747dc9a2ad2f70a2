"""The audio encoder and the text decoder."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mstar.layers import (
    Batch,
    Embedding,
    EncoderLayer,
    FeedForward,
    FusedLinear,
    Linear,
    OutputHead,
    PagedAttention,
    Weights,
)
from mstar.model.whisper.config import WhisperConfig
from mstar.model.whisper.features import LogMel


class AudioEncoder(nn.Module):
    def __init__(self, config: WhisperConfig) -> None:
        super().__init__()
        width = config.d_model
        self.log_mel = LogMel(config.num_mel_bins, config.window_samples)
        self.conv1 = nn.Conv1d(config.num_mel_bins, width, 3, padding=1)
        self.conv2 = nn.Conv1d(width, width, 3, stride=2, padding=1)
        self.embed_positions = Embedding(config.max_source_positions, width)
        self.layers = nn.ModuleList(
            EncoderLayer(
                width,
                config.encoder_attention_heads,
                config.encoder_ffn_dim,
                config.activation_function,
                qkv_bias=("self_attn.q_proj", "self_attn.v_proj"),
            )
            for _ in range(config.encoder_layers)
        )
        self.layer_norm = nn.LayerNorm(width)

    def prefill(self, batch: Batch) -> Tensor:
        positions = self.embed_positions.weight
        x = self.log_mel(batch["samples"]).to(positions.dtype)
        x = F.gelu(self.conv2(F.gelu(self.conv1(x))))
        x = (x.transpose(1, 2) + positions).flatten(0, 1)
        attention = batch.ragged("encoder_attn", [len(positions)] * len(batch))
        for layer in self.layers:
            x = layer(x, attention)
        return self.layer_norm(x).unflatten(0, (len(batch), -1))


class DecoderLayer(nn.Module):
    def __init__(self, config: WhisperConfig, layer: int) -> None:
        super().__init__()
        width = config.d_model
        self.layer, self.head_dim = layer, width // config.decoder_attention_heads
        self.self_attn_layer_norm = nn.LayerNorm(width)
        self.self_attn = nn.ModuleDict(
            {"out_proj": Linear(width, width, bias=True, split="inputs")}
        )
        self.qkv = FusedLinear(
            width,
            {f"self_attn.{part}_proj": width for part in "qkv"},
            bias=("self_attn.q_proj", "self_attn.v_proj"),
            split_unit=self.head_dim,
        )
        self.encoder_attn_layer_norm = nn.LayerNorm(width)
        self.encoder_attn = nn.ModuleDict(
            {
                "q_proj": Linear(width, width, bias=True, split="outputs"),
                "out_proj": Linear(width, width, bias=True, split="inputs"),
            }
        )
        self.audio_kv = FusedLinear(
            width,
            {f"encoder_attn.{part}_proj": width for part in "kv"},
            bias=("encoder_attn.v_proj",),
            split_unit=self.head_dim,
        )
        self.final_layer_norm = nn.LayerNorm(width)
        self.mlp = FeedForward(width, config.decoder_ffn_dim, config.activation_function)

    def write_context(self, audio: Tensor, cross: PagedAttention) -> None:
        cross.write(self.layer, *self.audio_kv.heads(audio, self.head_dim))

    def forward(self, x: Tensor, own: PagedAttention, cross: PagedAttention) -> Tensor:
        q, k, v = self.qkv.heads(self.self_attn_layer_norm(x), self.head_dim)
        x = x + self.self_attn["out_proj"](own(self.layer, q, k, v))
        q = self.encoder_attn["q_proj"](self.encoder_attn_layer_norm(x)).view(q.shape)
        x = x + self.encoder_attn["out_proj"](cross.read(self.layer, q))
        return x + self.mlp(self.final_layer_norm(x))


class TextDecoder(nn.Module):
    def __init__(self, config: WhisperConfig) -> None:
        super().__init__()
        self.embed_tokens = Embedding(config.vocab_size, config.d_model)
        self.embed_positions = Embedding(config.max_target_positions, config.d_model)
        self.layers = nn.ModuleList(DecoderLayer(config, n) for n in range(config.decoder_layers))
        self.layer_norm = nn.LayerNorm(config.d_model)
        self.head = OutputHead(config.vocab_size, config.d_model, tied_to=self.embed_tokens)

    def write_context(self, batch: Batch) -> None:
        audio, cross = torch.cat(batch["audio"]), batch.attention("cross_attn")
        for layer in self.layers:
            if isinstance(layer, DecoderLayer):
                layer.write_context(audio, cross)

    def forward(self, batch: Batch) -> Tensor:
        own, cross = batch.attention("attn"), batch.attention("cross_attn")
        x = self.embed_tokens(batch.tokens) + self.embed_positions(own.positions[0])
        for layer in self.layers:
            x = layer(x, own, cross)
        return self.layer_norm(x)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head(hidden)


def load_encoder(config: WhisperConfig, weights: Weights) -> AudioEncoder:
    names = {
        "^": "model.encoder.",
        ".layer_norm1": ".self_attn_layer_norm",
        ".layer_norm2": ".final_layer_norm",
        ".mlp.": ".",
    }
    return weights.load(AudioEncoder(config), names, ignore=("model.decoder.", "proj_out."))


def load_decoder(config: WhisperConfig, weights: Weights) -> TextDecoder:
    names = {"^": "model.decoder.", ".mlp.": "."}
    return weights.load(TextDecoder(config), names, ignore=("model.encoder.", "proj_out."))
