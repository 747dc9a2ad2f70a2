"""The code predictor, which writes the rest of a frame once the talker has its first code."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mstar.distributed.parallel import ALONE, building_for
from mstar.layers import CodeSampler, Embedding, Linear, RMSNorm, Rotation, ops
from mstar.layers.rotary import HeadNorms
from mstar.model.common.decoder.config import DecoderConfig
from mstar.model.common.decoder.network import Transformer
from mstar.model.common.talker.config import TalkerConfig


class FrameAttention:
    """Attention within one frame. All rows are equally long, so it needs no pages and no plan.

    Tokens lie position by position, and row by row within each.
    """

    def __init__(self, config: DecoderConfig, positions: int, like: Tensor) -> None:
        self._rows = len(like)
        tokens = positions * self._rows
        shape = (config.num_hidden_layers, 2, tokens, config.kv_heads, config.head_size)
        self._cache = like.new_empty(shape)
        self._slots = torch.arange(tokens, dtype=torch.int32, device=like.device)
        self.positions = self._slots[None] // self._rows
        self._new = slice(0, 0)

    def advance(self, tokens: int) -> slice:
        """Only the first step may add more than one position."""
        self._new = slice(self._new.stop, self._new.stop + tokens)
        return self._new

    def __call__(
        self,
        layer: int,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        rotation: Rotation,
        head_norms: tuple[RMSNorm, RMSNorm],
    ) -> Tensor:
        keys, values = self._cache[layer, :, : self._new.stop]
        norms = HeadNorms(head_norms[0].weight, head_norms[1].weight, head_norms[0].eps)
        q = ops.rotate_and_store(q, k, v, rotation, norms, keys, values, self._slots[self._new])
        q, k, v = (x.unflatten(0, (-1, self._rows)).permute(1, 2, 0, 3) for x in (q, keys, values))
        out = F.scaled_dot_product_attention(q, k, v, is_causal=q.shape[2] > 1, enable_gqa=True)
        return out.permute(2, 0, 1, 3).reshape(-1, q.shape[1] * q.shape[3])


class CodePredictor(nn.Module):
    def __init__(self, talker: TalkerConfig) -> None:
        super().__init__()
        config = self._config = talker.code_predictor_config
        groups, width = range(talker.num_code_groups - 1), talker.hidden_size
        # Its many tiny steps would lose more to all-reduces than they could gain.
        with building_for(ALONE):
            self.model = Transformer(config)
        self.embeddings = [Embedding(config.vocab_size, width) for _ in groups]
        self.model.codec_embedding = nn.ModuleList(self.embeddings)
        self.lm_head = nn.ModuleList(Linear(config.hidden_size, config.vocab_size) for _ in groups)
        self.small_to_mtp_projection = (
            nn.Identity()
            if width == config.hidden_size
            else Linear(width, config.hidden_size, True)
        )

    def forward(self, state: Tensor, first: Tensor, sample: CodeSampler) -> list[Tensor]:
        """From the talker's state and its code's embedding to the other codes."""
        attention = FrameAttention(self._config, len(self.lm_head) + 1, state)
        cos, sin = self.model.rotary(attention.positions)
        codes: list[Tensor] = []
        for group, head in enumerate(self.lm_head):
            x = self.embeddings[group - 1](codes[-1]) if codes else torch.cat([state, first])
            new = attention.advance(len(x))
            x, rotation = self.small_to_mtp_projection(x), Rotation(cos[new], sin[new])
            x = self.model.run_layers(x, attention, rotation)
            codes.append(sample(head(x[-len(state) :])))
        return codes
