"""The talker, with its own embedding of the text."""

from torch import Tensor

from mstar.layers import Batch, Embedding, Weights
from mstar.model.common.decoder.network import Transformer
from mstar.model.common.talker.network import BaseTalker, TextProjection
from mstar.model.qwen3_tts.config import Config


class Talker(BaseTalker):
    def __init__(self, config: Config) -> None:
        talker, width = config.talker_config, config.talker_config.text_hidden_size
        super().__init__(talker, Transformer(talker))
        self.text_embedding = Embedding(talker.text_vocab_size, width)
        self.text_projection = TextProjection(width, width, talker.hidden_size)

    def embed_text(self, batch: Batch, text: Tensor) -> Tensor:
        return self.text_projection(self.text_embedding(text))


def load_talker(config: Config, weights: Weights) -> Talker:
    names = {f"^{name}": f"model.{name}" for name in ("text_embedding", "codec_embedding")}
    return weights.load(Talker(config), names | {"^": "talker."})
