"""The Llama, with a head that scores only the tokens that can come next in a frame."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mstar.layers import Batch, mixes_adapters
from mstar.layers.loading.shard import Shard
from mstar.model.common.decoder.config import DecoderConfig
from mstar.model.common.decoder.network import Decoder
from mstar.model.orpheus.config import CODE_TOKENS, CODEBOOK_SIZE, END_OF_SPEECH, FRAME_TOKENS

# The codes, and enough before them to take in the end token and to align the GEMM's width.
_SCORED = range(CODE_TOKENS.start - 64, CODE_TOKENS.stop)
# A token's place in its frame rides on its hidden state, in columns enough to keep rows aligned.
_PLACE_COLUMNS = 8


class CodeHead(nn.Module):
    """Under a fifth of the output matrix. That is small enough for each rank to hold it all."""

    def __init__(self, config: DecoderConfig, embeddings: Tensor) -> None:
        super().__init__()
        self._shape = config.vocab_size, config.hidden_size
        self._tied = config.tie_word_embeddings
        rows = embeddings[_SCORED.start : _SCORED.stop]
        self._matrix = rows if self._tied else torch.empty_like(rows)
        ids, places = torch.arange(_SCORED.start, _SCORED.stop), torch.arange(FRAME_TOKENS)[:, None]
        own_codes = (ids - CODE_TOKENS.start) // CODEBOOK_SIZE == places
        self._banned = ~(own_codes | ((ids == END_OF_SPEECH) & (places == 0)))

    def shards(self, path: str) -> Iterator[tuple[str, Shard]]:
        if not self._tied:
            yield f"{path}.weight", Shard(self._matrix, self._shape, 0, _SCORED.start)

    def forward(self, hidden: Tensor) -> Tensor:
        scores = F.linear(hidden[:, :-_PLACE_COLUMNS], self._matrix)
        scores.masked_fill_(self._banned.index_select(0, hidden[:, -1].int()), -torch.inf)
        return F.pad(scores, (_SCORED.start, self._shape[0] - _SCORED.stop), value=-torch.inf)


class CodeWriter(Decoder):
    """One code out of its place would turn the rest of a sentence into noise, so none can be."""

    def __init__(self, config: DecoderConfig) -> None:
        super().__init__(config)
        following = (torch.arange(len(CODE_TOKENS)) // CODEBOOK_SIZE + 1) % FRAME_TOKENS
        self._next_place = torch.zeros(config.vocab_size, _PLACE_COLUMNS)
        self._next_place[CODE_TOKENS.start : CODE_TOKENS.stop, -1] = following

    def build_head(self, config: DecoderConfig) -> nn.Module:
        return CodeHead(config, self.embed_tokens.table)

    @mixes_adapters
    def forward(self, batch: Batch) -> Tensor:
        places = self._next_place.index_select(0, batch.tokens)
        return torch.cat([super().forward(batch), places], dim=1)
