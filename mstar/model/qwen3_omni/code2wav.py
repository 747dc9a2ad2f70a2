"""Code2Wav: the decoder of Qwen3-TTS, with averaged embeddings and upsampling that looks ahead."""

from collections.abc import Sequence

from torch import Tensor

from mstar.layers import Batch, Embedding, Weights
from mstar.model.common.codec.causal import Past
from mstar.model.common.codec.config import CodecConfig
from mstar.model.common.codec.network import LAYER_NAMES, ChunkDecoder, Stage
from mstar.model.qwen3_omni.thinker import Prefixes


class Code2Wav(ChunkDecoder):
    """Each stage drops the samples of its first input. Here they stay in place as zeros, which is
    what later layers would pad with, so chunks keep one shape and join into the whole decoding.
    """

    def __init__(self, config: CodecConfig, chunk_sizes: Sequence[int]) -> None:
        super().__init__(config, chunk_sizes, projects=False)
        entries = config.num_quantizers * config.codebook_size
        self.code_embedding = Embedding(entries, config.hidden_size)
        self._entries = self.code_embedding.weight.data
        # After each stage, how many of a stream's first samples are not real.
        self._dropped: list[int] = []
        for rate in config.upsample_rates:
            self._dropped.append((max(self._dropped, default=0) + 1) * rate)

    def codec_chunk(self, batch: Batch) -> list[Tensor]:
        rows = zip(super().codec_chunk(batch), batch.steps, strict=True)
        return [audio if step else audio[self._dropped[-1] :] for audio, step in rows]

    def join_codes(self, entries: Tensor, past: Past) -> Tensor:
        return entries.mean(2)

    def synthesize(self, x: Tensor, past: Past, is_first: Tensor) -> Tensor:
        dropped, is_first = iter(self._dropped), is_first[:, None, None]
        for part in self.decoder:
            if not isinstance(part, Stage):
                x = part(x, past)
                continue
            count, (activation, *layers) = next(dropped), part.block
            x = activation(x, past)
            for layer in layers:
                x = layer(x, past)
                x[:, :count].masked_fill_(is_first, 0)
        return x


def load_code2wav(config: CodecConfig, chunk_sizes: Sequence[int], weights: Weights) -> Code2Wav:
    at = Prefixes.of(weights)
    names = {"^": at.code2wav} | LAYER_NAMES
    return weights.load(Code2Wav(config, chunk_sizes), names, at.all_but(at.code2wav))
