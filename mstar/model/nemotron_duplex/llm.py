"""Nemotron-H. Each frame it hears the user, and writes one text token and one function token."""

import numpy as np
import torch
from torch import Tensor, nn

from mstar.layers import (
    Batch,
    Capture,
    Embedding,
    FusedLinear,
    Linear,
    PagedAttention,
    RMSNorm,
    Step,
    Weights,
)
from mstar.layers.attention.metadata import boundaries
from mstar.layers.staging import upload
from mstar.model.nemotron_duplex.config import ListenerConfig, LLMConfig, keys_beside
from mstar.model.nemotron_duplex.mamba import Mamba, Rows
from mstar.model.nemotron_duplex.vocabulary import Vocabulary
from mstar.sampling.frames import GREEDY, apply_repetition_penalty, mark_non_finite, plan_draws
from mstar.sampling.sampler import Sampler


class Attention(nn.Module):
    """It has no positions: the Mamba layers know the order."""

    def __init__(self, config: LLMConfig, layer: int) -> None:
        super().__init__()
        self._layer, self._head_dim = layer, config.head_dim
        queries = config.num_attention_heads * config.head_dim
        keys = config.num_key_value_heads * config.head_dim
        parts = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
        self.qkv = FusedLinear(config.hidden_size, parts)
        self.o_proj = Linear(queries, config.hidden_size)

    def forward(self, x: Tensor, attention: PagedAttention) -> Tensor:
        q, k, v = self.qkv.heads(x, self._head_dim)
        return self.o_proj(attention(self._layer, q.contiguous(), k, v))


class MLP(nn.Module):
    def __init__(self, config: LLMConfig, layer: int) -> None:
        super().__init__()
        self.up_proj = Linear(config.hidden_size, config.intermediate_size)
        self.down_proj = Linear(config.intermediate_size, config.hidden_size)

    def forward(self, x: Tensor, _: None) -> Tensor:
        x = self.up_proj(x).relu_()
        return self.down_proj(x.mul_(x))


_MIXERS = {"M": Mamba, "*": Attention, "-": MLP}


class Block(nn.Module):
    def __init__(self, config: LLMConfig, index: int) -> None:
        super().__init__()
        pattern = config.hybrid_override_pattern
        self.norm = RMSNorm(config.hidden_size, config.layer_norm_epsilon)
        self.mixer = _MIXERS[pattern[index]](config, pattern[:index].count(pattern[index]))


class LLM(nn.Module):
    """A call's `text_state` is its last two tokens less the pad's id, then a flag per word."""

    def __init__(
        self, config: LLMConfig, lanes: ListenerConfig, vocabulary: Vocabulary, device: torch.device
    ) -> None:
        super().__init__()
        self._config, self._lanes, self._pad = config, lanes, vocabulary.pad
        size, width, self._pattern = (
            config.vocab_size,
            config.hidden_size,
            config.hybrid_override_pattern,
        )
        self.embed_tokens = Embedding(size, width)
        self._blocks = [Block(config, index) for index in range(len(self._pattern))]
        self.layers = nn.ModuleList(self._blocks)
        self.norm_f = RMSNorm(width, config.layer_norm_epsilon)
        self.heads = FusedLinear(width, {"lm_head": size, "function_head": size})
        self._sampler = Sampler(size, 0, {}, device)
        # What the client reads in place of the tokens that time a turn.
        self._shown = {
            vocabulary.pad: None,
            vocabulary.start: None,
            vocabulary.end: vocabulary.newline,
        }
        self._is_word = torch.ones(size, dtype=torch.bool)
        self._is_word[list(self._shown)] = False

    def captures(self) -> list[Capture]:
        heard, penalty = torch.zeros(self._config.hidden_size), torch.ones(1, dtype=torch.float32)
        example = heard, penalty, plan_draws([0], [0], [GREEDY], 1)[0, 0]
        return [Capture(self.answer, example, state=("kv_cache", "recurrent_state", "text_state"))]

    def prefill_text(self, batch: Batch) -> None:
        """The system prompt takes the place of the user's voice."""
        lengths = np.array([len(ids) for ids in batch["ids"]])
        ids, edges = upload([np.concatenate(batch["ids"]), boundaries(lengths)], batch.device)
        silent = torch.full_like(ids, self._pad)
        self.transform(batch, self.embed_tokens(ids), silent, silent, edges)

    def decode(self, batch: Batch) -> Step:
        tokens = batch.replay(
            self.answer,
            torch.stack([window.items[0] for window in batch["feed"]]),
            torch.tensor(batch["penalty"], dtype=torch.float32)[:, None],
            plan_draws(batch.seeds, batch.steps, batch["draw"], 1)[:, 0],
        )
        return Step(None, codes=tokens)

    def transcribe(self, batch: Batch) -> list[int | None]:
        tokens = [window.items[0][0] for window in batch["feed"]]
        return [self._shown.get(token, token) for token in tokens]

    def answer(self, batch: Batch, heard: Tensor, penalty: Tensor, plan: Tensor) -> Tensor:
        state = batch.read_slots("text_state")
        last, said = state[:, :2].int() + self._pad, state[:, 2:]
        edges = torch.arange(len(heard) + 1, dtype=torch.int32, device=heard.device)
        hidden = self.transform(batch, heard, last[:, 0], last[:, 1], edges)
        logits = self.heads(hidden).view(len(heard), 2, -1)
        tokens, words = logits.argmax(2), logits[:, 0].float()
        drawn = self._sampler.sample(apply_repetition_penalty(words, said, penalty), plan)
        # When to speak is never left to chance, only what to say.
        tokens[:, 0] = torch.where(self._is_word[tokens[:, 0]], drawn, tokens[:, 0])
        text = tokens[:, :1]
        said.scatter_(1, text, self._is_word[text].float())
        state[:, :2] = tokens - self._pad
        batch.write_slots("text_state", state)
        return mark_non_finite(text, words)

    def transform(
        self, batch: Batch, heard: Tensor, text: Tensor, function: Tensor, edges: Tensor
    ) -> Tensor:
        lanes = self._lanes
        x = heard * lanes.duplex_user_channel_weight
        x.add_(self.embed_tokens(text), alpha=lanes.duplex_text_channel_weight)
        x.add_(self.embed_tokens(function), alpha=lanes.duplex_function_channel_weight)
        contexts = {"M": Rows(*batch.slots("recurrent_state"), edges), "*": batch.attention("attn")}
        residual = None
        for kind, block in zip(self._pattern, self._blocks, strict=True):
            x, residual = block.norm(x, residual)
            x = block.mixer(x, contexts.get(kind))
        return self.norm_f(x, residual)[0]


def load_llm(
    config: LLMConfig, lanes: ListenerConfig, vocabulary: Vocabulary, weights: Weights
) -> LLM:
    names = {"^layers": "llm.layers", "^norm_f": "llm.norm_f", "^": "stt_model."}
    llm = LLM(config, lanes, vocabulary, weights.device).requires_grad_(False)
    return weights.load(llm, names, keys_beside("stt_model.llm."))
