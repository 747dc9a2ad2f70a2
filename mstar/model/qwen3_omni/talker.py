"""The Talker: Qwen3-TTS's, with experts, and with text that comes from the Thinker."""

import torch
import torch.nn.functional as F
from torch import Tensor

from mstar.layers import Batch, Embedding, MixtureOfExperts, Weights
from mstar.model.common.decoder.network import Transformer
from mstar.model.common.talker.network import BaseTalker, TextProjection
from mstar.model.qwen3_omni.config import Config, TalkerConfig
from mstar.model.qwen3_omni.thinker import FractionalRotary, Prefixes

_WORDS_AT_ONCE = 8192


class SparseTransformer(Transformer):
    def build_mlp(self, config: TalkerConfig, layer: int) -> MixtureOfExperts:
        return MixtureOfExperts(
            config.hidden_size,
            config.moe_intermediate_size,
            config.num_experts,
            config.num_experts_per_tok,
            config.norm_topk_prob,
            config.shared_expert_intermediate_size,
        )


class Talker(BaseTalker):
    """It has its own copy of the Thinker's embeddings, so a reply reaches it as token ids."""

    def __init__(self, config: Config) -> None:
        talker = config.talker_config
        model = SparseTransformer(talker)
        model.rotary = FractionalRotary(talker.head_size, talker.rope)
        super().__init__(talker, model)
        widths = talker.text_hidden_size, talker.intermediate_size, talker.hidden_size
        self.text_embedding = Embedding(talker.text_vocab_size, talker.text_hidden_size)
        self.text_projection = TextProjection(*widths)
        self.hidden_projection = TextProjection(*widths)

    def after_load(self) -> None:
        """Projects every word once. A last row of zeros is for positions that have none."""
        super().after_load()
        parts = self.text_embedding.weight.split(_WORDS_AT_ONCE)
        self._words = F.pad(torch.cat([self.text_projection(part) for part in parts]), (0, 0, 0, 1))
        del self.text_embedding, self.text_projection

    def project_states(self, batch: Batch) -> tuple[Tensor, ...]:
        """The Thinker's states of media, as embeddings for the prompt."""
        states = torch.cat(batch["states"]).to(self._words.dtype)
        return self.hidden_projection(states).split_with_sizes(list(map(len, batch["states"])))

    def embed_text(self, batch: Batch, text: Tensor) -> Tensor:
        return batch.splice(self._words[text])


def load_talker(config: Config, weights: Weights) -> Talker:
    at = Prefixes.of(weights)
    names = {
        "^codec_embedding": "model.codec_embedding",
        "^": at.talker,
        "^talker.text_embedding": f"{at.text}embed_tokens",
    }
    return weights.load(Talker(config), names, at.all_but(at.talker))
