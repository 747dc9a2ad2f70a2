"""How the talker reads a token: from its characters. All are worked out once, while loading."""

from collections import defaultdict

import torch
from torch import Tensor, nn

from mstar.layers import Embedding, Linear, Rotary, Rotation, ops
from mstar.model.common.codec.causal import parameter
from mstar.model.nemotron_duplex import gemma
from mstar.model.nemotron_duplex.config import GemmaConfig
from mstar.model.nemotron_duplex.vocabulary import Vocabulary

_CHARACTERS_AT_ONCE = 16_384


class SubwordAttention(gemma.Projections):
    """T5Gemma's, over each word of `length` characters."""

    def forward(self, x: Tensor, length: int, rotation: Rotation) -> Tensor:
        q, k, v = self.qkv.heads(x, self.config.head_dim)
        q, k, v = (
            part.unflatten(0, (-1, length)).transpose(1, 2)
            for part in (ops.rotate(q, rotation), ops.rotate(k, rotation), v)
        )
        k, v = (part.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for part in (k, v))
        scores = (q @ k.mT).float() * self.config.query_pre_attn_scalar**-0.5
        if cap := self.config.attn_logit_softcapping:
            scores = (scores / cap).tanh() * cap
        out = scores.softmax(3).to(v.dtype) @ v
        return self.o_proj(out.transpose(1, 2).reshape(len(x), -1))


class Kinds(nn.Module):
    """An embedding for each kind of token, and each token's kind."""

    def __init__(self, tokens: int, kinds: int, width: int) -> None:
        super().__init__()
        self.of_token = parameter(tokens, dtype=torch.float32)
        self.embedding = parameter(kinds, width)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.embedding[self.of_token[tokens].long().clamp(0, len(self.embedding) - 1)]


class SubwordEncoder(nn.Module):
    def __init__(self, config: GemmaConfig, vocabulary: Vocabulary, width: int) -> None:
        super().__init__()
        self._vocabulary, self._width = vocabulary, width
        alphabet = sorted(
            (t for t in vocabulary.ids if len(t) == 1), key=vocabulary.ids.__getitem__
        )
        self._letters = {letter: number for number, letter in enumerate(alphabet)}
        self.embed_tokens = Embedding(len(alphabet) + 1, config.hidden_size)
        self.encoder = gemma.Stack(
            [SubwordAttention(config) for _ in range(config.num_hidden_layers)]
        )
        self._rotary = Rotary(config.head_dim, {"rope_theta": config.rope_theta or 10_000})
        self.proj_embedding = Linear(config.hidden_size, width)
        self.continues_word = Kinds(vocabulary.size + 1, 2, width)
        self.bounds_turn = Kinds(vocabulary.size, 3, width)

    def unspelled(self, tokens: Tensor) -> Tensor:
        return self.continues_word(tokens) + self.bounds_turn(tokens)

    def table(self) -> Tensor:
        """[tokens, width]. Tokens of one length go together, so none is padded."""
        by_length: defaultdict[int, dict[int, list[int]]] = defaultdict(dict)
        for text, token in self._vocabulary.ids.items():
            if letters := [self._letters[letter] for letter in text if letter in self._letters]:
                by_length[len(letters)][token] = letters
        table = self.unspelled(torch.arange(self._vocabulary.size))
        for length, words in by_length.items():
            count = max(1, _CHARACTERS_AT_ONCE // length)
            ids, spellings = torch.tensor(list(words)), torch.tensor(list(words.values()))
            for tokens, spelled in zip(ids.split(count), spellings.split(count), strict=True):
                table[tokens] += self._read(spelled)
        return table

    def _read(self, letters: Tensor) -> Tensor:
        words, length = letters.shape
        x = self.embed_tokens(letters.flatten())
        rotation = self._rotary(torch.arange(length).repeat(1, words))
        x = self.encoder(x * x.shape[1] ** 0.5, length, rotation)
        return self.proj_embedding(x.view(words, length, -1).mean(1))


def subword_names(config: GemmaConfig) -> dict[str, str]:
    """For `Weights.load`."""
    norms = {"input_layernorm": "pre_self_attn", "post_attention_layernorm": "post_self_attn"}
    return {
        **{
            f"encoder.layers.{n}.{ours}": f"encoder.layers.{n}.{theirs}_layernorm"
            for n in range(config.num_hidden_layers)
            for ours, theirs in norms.items()
        },
        "embed_subword.encoder": "embed_subword.backbone.encoder",
        "continues_word.of_token": "subword_flag_emb.is_continuation",
        "continues_word.embedding": "subword_flag_emb.cont_emb.weight",
        "bounds_turn.of_token": "bos_eos_emb.special_flags",
        "bounds_turn.embedding": "bos_eos_emb.special_emb.weight",
    }
