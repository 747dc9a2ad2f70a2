"""Nemotron-H. Each frame it hears the user, and writes one text token and one function token."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from mstar.layers import (
    Batch,
    CodeSampler,
    Embedding,
    FrameModule,
    FusedLinear,
    Linear,
    PagedAttention,
    RMSNorm,
    Weights,
    mixes_adapters,
)
from mstar.model.nemotron_duplex.config import Config, ListenerConfig, LLMConfig, keys_beside
from mstar.model.nemotron_duplex.mamba import Mamba
from mstar.model.nemotron_duplex.vocabulary import Vocabulary

# No temperature or noise can outweigh this logit.
_CERTAIN = 1e29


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


class LLM(FrameModule):
    """Its codes are the two tokens. The system prompt takes the place of the user's voice."""

    def __init__(self, config: LLMConfig, lanes: ListenerConfig, vocabulary: Vocabulary) -> None:
        super().__init__()
        self._lanes, self._pattern = lanes, config.hybrid_override_pattern
        size, width = config.vocab_size, config.hidden_size
        self.embed_tokens = Embedding(size, width)
        self._blocks = [Block(config, index) for index in range(len(self._pattern))]
        self.layers = nn.ModuleList(self._blocks)
        self.norm_f = RMSNorm(width, config.layer_norm_epsilon)
        self.heads = FusedLinear(width, {"lm_head": size, "function_head": size})
        # What the client reads in place of the tokens that time a turn.
        self._shown = {
            vocabulary.pad: None,
            vocabulary.start: None,
            vocabulary.end: vocabulary.newline,
        }
        self._turn_tokens = torch.tensor(list(self._shown))

    def transcribe(self, batch: Batch) -> list[int | None]:
        tokens = [window.items[0][0] for window in batch["feed"]]
        return [self._shown.get(token, token) for token in tokens]

    def sample_frame(self, hidden: Tensor, previous: Tensor, sample: CodeSampler) -> Tensor:
        logits = self.heads(hidden).view(len(hidden), 2, -1)
        best = logits.argmax(2)
        # When to speak is never left to chance, only what to say.
        times_a_turn = (best[:, :1] == self._turn_tokens).any(1, keepdim=True)
        words = logits[:, 0].float().scatter_add_(1, best[:, :1], times_a_turn * _CERTAIN)
        return torch.stack([sample(words, unpenalised=self._turn_tokens), best[:, 1].int()], dim=1)

    @mixes_adapters
    def forward(self, batch: Batch) -> Tensor:
        # A condition that the voice replaces is no token.
        text, function, prompt = self.embed_tokens(batch.tokens.clamp(min=0).T.flatten()).chunk(3)
        lanes = self._lanes
        x = batch.splice(prompt) * lanes.duplex_user_channel_weight
        x.add_(text, alpha=lanes.duplex_text_channel_weight)
        x.add_(function, alpha=lanes.duplex_function_channel_weight)
        contexts = {"M": batch.recurrence("recurrent_state"), "*": batch.attention("attn")}
        residual = None
        for kind, block in zip(self._pattern, self._blocks, strict=True):
            x, residual = block.norm(x, residual)
            x = block.mixer(x, contexts.get(kind))
        return self.norm_f(x, residual)[0]


def load_llm(
    config: LLMConfig, call: Config, vocabulary: Callable[[], Vocabulary], weights: Weights
) -> LLM:
    names = {"^layers": "llm.layers", "^norm_f": "llm.norm_f", "^": "stt_model."}
    llm = LLM(config, call.listener, vocabulary()).requires_grad_(False)
    return weights.load(llm, names, keys_beside("stt_model.llm."))
