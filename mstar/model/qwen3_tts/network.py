"""The talker with its own text embedding, and the codec with this family's codebooks."""

from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mstar.layers import Batch, Embedding, Weights, allow_lora
from mstar.layers.loading.shard import Shard
from mstar.model.common.codec.causal import Conv, Past, parameter
from mstar.model.common.codec.config import FIRST_KERNEL, CodecConfig
from mstar.model.common.codec.network import LAYER_NAMES, ChunkDecoder
from mstar.model.common.decoder.network import Transformer
from mstar.model.common.talker.network import BaseTalker, TextProjection
from mstar.model.qwen3_tts.config import CODEC_FOLDER, Config

_LEAST_USAGE = 1e-5


class Talker(BaseTalker):
    def __init__(self, config: Config) -> None:
        talker, width = config.talker_config, config.talker_config.text_hidden_size
        super().__init__(talker, Transformer(talker))
        self.text_embedding = Embedding(talker.text_vocab_size, width)
        self.text_projection = TextProjection(width, width, talker.hidden_size)
        allow_lora(self.text_embedding)

    def embed_text(self, batch: Batch, text: Tensor) -> Tensor:
        return self.text_projection(self.text_embedding(text))


def load_talker(config: Config, weights: Weights) -> Talker:
    names = {f"^{name}": f"model.{name}" for name in ("text_embedding", "codec_embedding")}
    return weights.load(Talker(config), names | {"^": "talker."})


class Codebooks(nn.Module):
    """Each entry is stored as the sum of its cluster, and the cluster's size."""

    def __init__(self, config: CodecConfig, count: int) -> None:
        super().__init__()
        size, width = config.codebook_size, config.codebook_dim
        self.sums = parameter(count, size, width // 2, dtype=torch.float32)
        self.usages = parameter(count, size, dtype=torch.float32)
        self.projection = parameter(width, width // 2, 1)

    def shards(self, path: str) -> Iterator[tuple[str, Shard]]:
        tensors: dict[str, Tensor] = {"output_proj.weight": self.projection}
        for number, (sums, usages) in enumerate(zip(self.sums, self.usages, strict=True)):
            tensors[f"vq.layers.{number}._codebook.embedding_sum"] = sums
            tensors[f"vq.layers.{number}._codebook.cluster_usage"] = usages
        for name, tensor in tensors.items():
            yield f"quantizer.{path}.{name}", Shard(tensor, tuple(tensor.shape))

    def entries(self) -> Tensor:
        """[codebooks * size, width], already projected."""
        means = (self.sums / self.usages.clamp(min=_LEAST_USAGE)[..., None]).flatten(0, 1)
        return F.linear(means, self.projection[..., 0].float()).to(self.projection.dtype)


class Codec(ChunkDecoder):
    def __init__(self, config: CodecConfig, chunk_sizes: Sequence[int]) -> None:
        super().__init__(config, chunk_sizes, projects=True)
        self.rvq_first = Codebooks(config, 1)
        self.rvq_rest = Codebooks(config, config.num_quantizers - 1)
        self.pre_conv = Conv(config.codebook_dim, config.latent_dim, FIRST_KERNEL)

    def after_load(self) -> None:
        self._entries = torch.cat([self.rvq_first.entries(), self.rvq_rest.entries()])
        del self.rvq_first, self.rvq_rest

    def join_codes(self, entries: Tensor, past: Past) -> Tensor:
        return self.pre_conv(entries.sum(2), past)


def load_codec(config: CodecConfig, chunk_sizes: Sequence[int], weights: Weights) -> Codec:
    names = {"^": "decoder."} | LAYER_NAMES
    # The encoder and the quantisers' inputs serve only to turn sound into codes.
    unused = [f"decoder.quantizer.rvq_{part}.input_proj." for part in ("first", "rest")]
    return weights.part(CODEC_FOLDER).load(Codec(config, chunk_sizes), names, ("encoder.", *unused))
