"""The audio encoder and the text decoder."""

import itertools

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mstar.distributed.parallel import current_parallel
from mstar.layers import (
    Batch,
    Embedding,
    FeedForward,
    FusedLinear,
    Linear,
    NodeModule,
    OutputHead,
    PagedAttention,
    TokenModule,
    Weights,
    allow_lora,
    encode,
    mixes_adapters,
)
from mstar.layers.mel import LogMel
from mstar.layers.staging import upload
from mstar.model.common.qwen_audio.network import LAYER_NAMES, build_layers
from mstar.model.whisper.config import SAMPLE_RATE, GenerationConfig, WhisperConfig
from mstar.model.whisper.rules import TimestampRules

_BIASED = ("self_attn.q_proj", "self_attn.v_proj")
_DECODER_NAMES = {
    "^": "model.decoder.",
    "^model.decoder.head.": "proj_out.",
    ".self_out.": ".self_attn.out_proj.",
    ".cross_q.": ".encoder_attn.q_proj.",
    ".cross_out.": ".encoder_attn.out_proj.",
    ".mlp.": ".",
}


class AudioEncoder(NodeModule):
    def __init__(self, config: WhisperConfig) -> None:
        super().__init__()
        width = config.d_model
        self.log_mel = LogMel(config.num_mel_bins)
        self.window_samples = round(config.window_seconds * SAMPLE_RATE)
        self.conv1 = nn.Conv1d(config.num_mel_bins, width, 3, padding=1)
        self.conv2 = nn.Conv1d(width, width, 3, stride=2, padding=1)
        self.embed_positions = Embedding(config.max_source_positions, width)
        self.layers = build_layers(config, qkv_bias=_BIASED)
        self.layer_norm = nn.LayerNorm(width)

    @mixes_adapters
    def prefill(self, batch: Batch) -> Tensor:
        positions = self.embed_positions.weight
        x = self.log_mel.of_windows(batch["samples"], self.window_samples).to(positions.dtype)
        x = F.gelu(self.conv2(F.gelu(self.conv1(x))))
        x = (x.transpose(1, 2) + positions).flatten(0, 1)
        attention = batch.ragged("encoder_attn", [len(positions)] * len(batch))
        return encode(x, self.layers, self.layer_norm, attention).unflatten(0, (len(batch), -1))


class DecoderLayer(nn.Module):
    def __init__(self, config: WhisperConfig, layer: int) -> None:
        super().__init__()
        width = config.d_model
        self.layer, self.head_dim = layer, width // config.decoder_attention_heads
        self.self_attn_layer_norm = nn.LayerNorm(width)
        self.self_out = Linear(width, width, bias=True, split="inputs")
        parts = {f"self_attn.{part}_proj": width for part in "qkv"}
        self.qkv = FusedLinear(width, parts, _BIASED, self.head_dim)
        self.encoder_attn_layer_norm = nn.LayerNorm(width)
        self.cross_q = Linear(width, width, bias=True, split="outputs")
        self.cross_out = Linear(width, width, bias=True, split="inputs")
        parts = {f"encoder_attn.{part}_proj": width for part in "kv"}
        self.audio_kv = FusedLinear(width, parts, ("encoder_attn.v_proj",), self.head_dim)
        self.final_layer_norm = nn.LayerNorm(width)
        self.mlp = FeedForward(width, config.decoder_ffn_dim, config.activation_function)

    def forward(self, x: Tensor, own: PagedAttention, cross: PagedAttention) -> Tensor:
        q, k, v = self.qkv.heads(self.self_attn_layer_norm(x), self.head_dim)
        x = x + self.self_out(own(self.layer, q, k, v))
        q = self.cross_q(self.encoder_attn_layer_norm(x)).view(q.shape)
        x = x + self.cross_out(cross.read(self.layer, q))
        return x + self.mlp(self.final_layer_norm(x))

    def replay(self, x: Tensor, audio: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """`forward` on equally long rows, with no cache. Adds cross-attention's q and k."""

        def heads(parts: tuple[Tensor, ...]) -> list[Tensor]:
            return [part.unflatten(0, (len(audio), -1)).transpose(1, 2) for part in parts]

        def attend(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
            out = F.scaled_dot_product_attention(q, k, v, is_causal=causal)
            return out.transpose(1, 2).reshape(len(x), -1)

        q, k, v = heads(self.qkv.heads(self.self_attn_layer_norm(x), self.head_dim))
        x = x + self.self_out(attend(q, k, v, True))
        q = self.cross_q(self.encoder_attn_layer_norm(x))
        keys_and_values = self.audio_kv.heads(audio.flatten(0, 1), self.head_dim)
        q, k, v = heads((q.view(len(x), -1, self.head_dim), *keys_and_values))
        x = x + self.cross_out(attend(q, k, v, False))
        return x + self.mlp(self.final_layer_norm(x)), q, k


class TextDecoder(TokenModule):
    def __init__(self, config: WhisperConfig, tokens: GenerationConfig, tied: bool) -> None:
        super().__init__()
        self._config, self._tokens = config, tokens
        self._group = current_parallel().tensor
        layers, heads = config.decoder_layers, config.decoder_attention_heads
        upper_half = list(itertools.product(range(layers // 2, layers), range(heads)))
        aligning, own = tokens.alignment_heads or upper_half, self._group.partition(heads, "heads")
        # Per layer up to the last that has one, this rank's alignment heads.
        self._alignment_heads = [
            [head - own.start for layer, head in aligning if layer == number and head in own]
            for number in range(max(aligning)[0] + 1)
        ]
        self.embed_tokens = Embedding(config.vocab_size, config.d_model)
        allow_lora(self.embed_tokens)
        self.embed_positions = Embedding(config.max_target_positions, config.d_model)
        self.layers = nn.ModuleList(DecoderLayer(config, n) for n in range(config.decoder_layers))
        self.layer_norm = nn.LayerNorm(config.d_model)
        self.head = OutputHead(
            config.vocab_size, config.d_model, self.embed_tokens if tied else None
        )

    @mixes_adapters
    def write_context(self, batch: Batch) -> None:
        audio, cross = torch.cat(batch["audio"]), batch.attention("cross_attn")
        for layer in self.layers:
            if isinstance(layer, DecoderLayer):
                cross.write(layer.layer, *layer.audio_kv.heads(audio, layer.head_dim))

    @mixes_adapters
    def forward(self, batch: Batch) -> Tensor:
        own, cross = batch.attention("attn"), batch.attention("cross_attn")
        x = self.embed_tokens(batch.tokens) + self.embed_positions(own.positions[0])
        for layer in self.layers:
            x = layer(x, own, cross)
        return self.layer_norm(x)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head(hidden)

    def token_rules(self, slots: int, device: torch.device) -> TimestampRules:
        return TimestampRules(self._tokens, self._config.vocab_size, slots, device)

    @mixes_adapters
    def align(self, batch: Batch) -> list[Tensor]:
        """Per row, [tokens, positions]: how strongly the choice of the next token looks there."""
        texts, audio = batch["tokens"], batch.stack("audio")
        longest = max(map(len, texts))
        padded = np.array([text + [0] * (longest - len(text)) for text in texts])
        [ids] = upload([padded.reshape(-1)], batch.device)
        x = self.embed_tokens(ids) + self.embed_positions.weight[:longest].repeat(len(batch), 1)
        sizes = list(zip(map(len, texts), batch["positions"], strict=True))
        match = x.new_zeros(len(batch), longest, audio.shape[1], dtype=torch.float32)
        for layer, heads in zip(self.layers, self._alignment_heads, strict=False):
            assert isinstance(layer, DecoderLayer)
            x, q, k = layer.replay(x, audio)
            for row, (tokens, positions) in enumerate(sizes if heads else ()):
                queries = torch.stack([q[row, head, :tokens] for head in heads]).float()
                keys = torch.stack([k[row, head, :positions] for head in heads]).float()
                weights = (queries @ keys.mT * layer.head_dim**-0.5).softmax(-1)
                match[row, :tokens, :positions] += self._sharpen(weights).sum(0)
        rows = zip(self._group.all_reduce(match), batch["first_row"], sizes, strict=True)
        return [row[first:stop, :positions].contiguous() for row, first, (stop, positions) in rows]

    def _sharpen(self, weights: Tensor) -> Tensor:
        """Standardise each position over the tokens, then take a running median over time."""
        spread, mean = torch.std_mean(weights, dim=1, keepdim=True, correction=0)
        scores, width = (weights - mean) / spread.clamp(min=1e-20), self._config.median_filter_width
        if scores.shape[-1] <= width // 2:
            return scores
        return F.pad(scores, [width // 2] * 2, "reflect").unfold(-1, width, 1).median(-1).values


def load_encoder(config: WhisperConfig, weights: Weights) -> AudioEncoder:
    names = LAYER_NAMES | {"^": "model.encoder."}
    return weights.load(AudioEncoder(config), names, ignore=("model.decoder.", "proj_out."))


def load_decoder(config: WhisperConfig, tokens: GenerationConfig, weights: Weights) -> TextDecoder:
    keys = "model.decoder.embed_tokens.weight", "proj_out.weight"
    tied = config.tie_word_embeddings and weights.tie(*keys)
    return weights.load(TextDecoder(config, tokens, tied), _DECODER_NAMES, ("model.encoder.",))
