"""The talker. One step samples every code of a frame, and never waits for the device."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mstar.layers import Batch, CodeSampler, Embedding, FrameModule, Linear, mixes_adapters
from mstar.model.common.decoder.network import Transformer
from mstar.model.common.talker.config import TalkerConfig
from mstar.model.common.talker.predictor import CodePredictor


class TextProjection(nn.Sequential):
    def __init__(self, inputs: int, inner: int, outputs: int) -> None:
        super().__init__()
        self.linear_fc1 = Linear(inputs, inner, bias=True)
        self.activation = nn.SiLU()
        self.linear_fc2 = Linear(inner, outputs, bias=True)


class BaseTalker(FrameModule):
    """A position's input is the sum of its codes' embeddings and its text token's."""

    def __init__(self, talker: TalkerConfig, model: Transformer) -> None:
        super().__init__()
        self.model = model
        self.codec_embedding = Embedding(talker.vocab_size, talker.hidden_size)
        self.codec_head = Linear(talker.hidden_size, talker.vocab_size)
        self.code_predictor = CodePredictor(talker)

    def embed_text(self, batch: Batch, text: Tensor) -> Tensor:
        raise NotImplementedError

    def after_load(self) -> None:
        """One table serves all codebooks. A row of zeros before each stands for a missing code."""
        books = [self.codec_embedding, *self.code_predictor.embeddings]
        self._codes = torch.cat([F.pad(book.weight, (0, 0, 1, 0)) for book in books])
        starts = list(itertools.accumulate((1 + len(book.weight) for book in books), initial=1))
        self._starts = torch.tensor(starts[:-1], dtype=torch.int32, device=self._codes.device)
        for book, start in zip(books, starts, strict=False):
            book.table = book.weight.data = self._codes[start : start + len(book.weight)]

    @mixes_adapters
    def forward(self, batch: Batch) -> Tensor:
        codes, text = batch.tokens[:, :-1], batch.tokens[:, -1]
        sound = self._codes[codes + self._starts].sum(1, dtype=torch.float32)
        x, attention = self.embed_text(batch, text).add_(sound), batch.attention("talker_attn")
        return self.model.run_layers(x, attention, self.model.rotary(attention.positions))

    def sample_frame(self, hidden: Tensor, previous: Tensor, sample: CodeSampler) -> Tensor:
        first = sample(self.codec_head(hidden))
        others = self.code_predictor(hidden, self.codec_embedding(first), sample)
        return torch.stack([first, *others], dim=1)
