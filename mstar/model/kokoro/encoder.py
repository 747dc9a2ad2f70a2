"""The text side: from phonemes and a voice to features and a duration for each phoneme."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from mstar.graph import Checkpoint
from mstar.layers import Batch, NodeModule, Step, Weights
from mstar.layers.staging import to_device, to_host, upload
from mstar.model.kokoro.blocks import SLOPE, Conv, TwoWayLSTM
from mstar.model.kokoro.config import WEIGHTS_FILE, KokoroConfig
from mstar.model.kokoro.packing import Packing
from mstar.model.kokoro.voices import find_voices

_ALBERT_EPSILON = 1e-12
# With this bias, made-up weights speak at about the real model's three frames per phoneme.
_RANDOM_DURATION_BIAS = -2.8

_LAYER = "bert.encoder.albert_layer_groups.0.albert_layers.0."
_RENAME = {
    "^bert.widen.": "bert.encoder.embedding_hidden_mapping_in.",
    "^bert.attention.": _LAYER + "attention.",
    "^bert.ffn_norm.": _LAYER + "full_layer_layer_norm.",
    "^bert.ffn": _LAYER + "ffn",
    "^phonemes.": "text_encoder.",
    # The norm after each of its convolutions.
    ".1.weight": ".1.gamma",
    ".1.bias": ".1.beta",
    "^prosody.": "predictor.text_encoder.lstms.",
    "^duration_lstm.": "predictor.lstm.",
    "^duration.": "predictor.duration_proj.linear_layer.",
}
_NOT_OURS = (
    *("decoder.", "predictor.shared.", "predictor.F0", "predictor.N"),
    *("bert.pooler.", "bert.embeddings.position_ids"),
)


class Albert(nn.Module):
    """One post-norm transformer layer, applied many times."""

    def __init__(self, config: KokoroConfig) -> None:
        super().__init__()
        sizes = self._sizes = config.plbert
        narrow, width = sizes.embedding_size, sizes.hidden_size
        self.embeddings = nn.ModuleDict(
            {
                "word_embeddings": nn.Embedding(config.n_token, narrow),
                "position_embeddings": nn.Embedding(sizes.max_position_embeddings, narrow),
                "token_type_embeddings": nn.Embedding(2, narrow),
                "LayerNorm": nn.LayerNorm(narrow, _ALBERT_EPSILON),
            }
        )
        self.widen = nn.Linear(narrow, width)
        self.attention = nn.ModuleDict(
            {name: nn.Linear(width, width) for name in ("query", "key", "value", "dense")}
        )
        self.attention["LayerNorm"] = nn.LayerNorm(width, _ALBERT_EPSILON)
        self.ffn = nn.Linear(width, sizes.intermediate_size)
        self.ffn_output = nn.Linear(sizes.intermediate_size, width)
        self.ffn_norm = nn.LayerNorm(width, _ALBERT_EPSILON)

    def forward(self, ids: Tensor, positions: Tensor, packing: Packing) -> Tensor:
        tables, attention = self.embeddings, self.attention
        x = tables["word_embeddings"](ids) + tables["position_embeddings"](positions)
        x = x + tables["token_type_embeddings"](ids.new_zeros(1))
        x = self.widen(tables["LayerNorm"](x))
        visible = packing.is_real[packing.grid][:, None, None]
        rows, heads = packing.owners * packing.is_real, (self._sizes.num_attention_heads, -1)
        for _ in range(self._sizes.num_hidden_layers):
            q, k, v = (
                attention[name](x)[packing.grid].unflatten(2, heads).transpose(1, 2)
                for name in ("query", "key", "value")
            )
            mixed = functional.scaled_dot_product_attention(q, k, v, visible)
            x = attention["LayerNorm"](x + attention["dense"](mixed[rows, :, positions].flatten(1)))
            inner = functional.gelu(self.ffn(x), approximate="tanh")
            x = self.ffn_norm(x + self.ffn_output(inner))
        return x


class _StyledChannelNorm(nn.Module):
    def __init__(self, style_dim: int, width: int) -> None:
        super().__init__()
        self.fc = nn.Linear(style_dim, 2 * width)

    def forward(self, x: Tensor, style: Tensor, packing: Packing) -> Tensor:
        gain, bias = packing.spread(self.fc(style)).chunk(2, 1)
        return torch.addcmul(bias, functional.layer_norm(x, x.shape[1:]), 1 + gain)


class PhonemeEncoder(nn.Module):
    """What is said, whatever the voice."""

    def __init__(self, config: KokoroConfig) -> None:
        super().__init__()
        width, kernel = config.hidden_dim, config.text_encoder_kernel_size
        self.embedding = nn.Embedding(config.n_token, width)
        self.cnn = nn.ModuleList(
            nn.Sequential(Conv(width, width, kernel), nn.LayerNorm(width), nn.LeakyReLU(SLOPE))
            for _ in range(config.n_layer)
        )
        self.lstm = TwoWayLSTM(width, width)

    def forward(self, ids: Tensor, packing: Packing) -> Tensor:
        x = self.embedding(ids)
        for layer in self.cnn:
            x = layer(packing.clear_gaps(x))
        return self.lstm.run(x, packing)


class TextEncoder(NodeModule):
    def __init__(self, config: KokoroConfig, voices: Tensor) -> None:
        """`voices` is [phoneme counts, voices, two styles]."""
        super().__init__()
        width, styled = config.hidden_dim, config.hidden_dim + config.style_dim
        self._voices = voices
        self._gap = max(1, config.text_encoder_kernel_size // 2)
        self.bert = Albert(config)
        self.bert_encoder = nn.Linear(config.plbert.hidden_size, width)
        self.phonemes = PhonemeEncoder(config)
        self.prosody = nn.ModuleList()
        for _ in range(config.n_layer):
            self.prosody += TwoWayLSTM(styled, width), _StyledChannelNorm(config.style_dim, width)
        self.duration_lstm = TwoWayLSTM(styled, width)
        self.duration = nn.Linear(width, config.max_dur)

    def encode(self, batch: Batch) -> Step:
        """Each step takes a row's next sentence, and emits what the decoder needs for it."""
        texts = list(zip(batch["sentences"], batch.steps, strict=True))
        sentences = [[0, *text[step], 0] for text, step in texts]
        packing = Packing([len(sentence) for sentence in sentences], self._gap, batch.device)
        tokens = np.zeros((2, packing.size), np.int32)
        for span, sentence in zip(packing.spans, sentences, strict=True):
            tokens[:, span] = sentence, range(len(sentence))
        ids, positions = upload([tokens], batch.device)[0]
        speeds = to_device(torch.tensor(batch["speed"], dtype=torch.float32), batch.device)
        shares = to_device(torch.tensor(batch["blend"], dtype=torch.float32), batch.device)
        # A voice has a style for each count of phonemes, from one up.
        styles = (shares[:, :, None] * self._voices[packing.lengths - 3]).sum(1)

        features, durations = self(ids, positions, styles.chunk(2, 1)[1], packing)
        frames = (durations / packing.spread(speeds[:, None])[:, 0]).round()
        # On the host by the time the decoder runs, which so knows its sizes without waiting.
        frames = to_host(torch.where(packing.is_real, frames.nan_to_num(), 0).clamp(min=1).int())
        items = [
            (features[span], frames[span], style)
            for span, style in zip(packing.spans, styles, strict=True)
        ]
        return Step(None, items, torch.tensor([step + 1 == len(text) for text, step in texts]))

    def forward(
        self, ids: Tensor, positions: Tensor, style: Tensor, packing: Packing
    ) -> tuple[Tensor, Tensor]:
        x, styles = self.bert_encoder(self.bert(ids, positions, packing)), packing.spread(style)
        for lstm, norm in zip(self.prosody[::2], self.prosody[1::2], strict=True):
            assert isinstance(lstm, TwoWayLSTM)
            x = norm(lstm.run(torch.cat([x, styles], 1), packing), style, packing)
        x = torch.cat([x, styles], 1)
        durations = self.duration(self.duration_lstm.run(x, packing)).sigmoid().sum(1)
        return torch.cat([self.phonemes(ids, packing), x], 1), durations


def load_text_encoder(
    config: KokoroConfig, checkpoint: Checkpoint, weights: Weights
) -> TextEncoder:
    """In float32 on any device: a duration that rounds the other way changes the whole sentence."""
    # For the whole worker: by default cuDNN gives float32 layers only 10 bits of mantissa.
    torch.backends.cudnn.allow_tf32 = False
    voices, shape = find_voices(checkpoint).names, (config.max_phonemes, 1, 2 * config.style_dim)
    table = torch.cat([weights.tensor(f"voices/{name}.pt", shape) for name in voices], 1)
    encoder = weights.load(TextEncoder(config, table).float(), _RENAME, _NOT_OURS, WEIGHTS_FILE)
    if checkpoint.random:
        nn.init.constant_(encoder.duration.bias, _RANDOM_DURATION_BIAS)
    return encoder
