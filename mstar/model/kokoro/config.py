"""The checkpoint's config.json."""

import math

from msgspec import Struct, field

SAMPLE_RATE = 24_000
WEIGHTS_FILE = "kokoro-v1_0.pth"


class AlbertConfig(Struct, frozen=True):
    hidden_size: int = 768
    num_attention_heads: int = 12
    intermediate_size: int = 2048
    max_position_embeddings: int = 512
    num_hidden_layers: int = 12
    embedding_size: int = 128


class VocoderConfig(Struct, frozen=True):
    upsample_initial_channel: int = 512
    upsample_rates: tuple[int, ...] = (10, 6)
    upsample_kernel_sizes: tuple[int, ...] = (20, 12)
    resblock_kernel_sizes: tuple[int, ...] = (3, 7, 11)
    resblock_dilation_sizes: tuple[tuple[int, ...], ...] = ((1, 3, 5),) * 3
    gen_istft_n_fft: int = 20
    gen_istft_hop_size: int = 5

    @property
    def samples_per_pitch(self) -> int:
        """Pitch is predicted twice per frame."""
        return math.prod(self.upsample_rates) * self.gen_istft_hop_size


class KokoroConfig(Struct, frozen=True):
    vocab: dict[str, int]
    n_token: int = 178
    hidden_dim: int = 512
    style_dim: int = 128
    n_layer: int = 3
    max_dur: int = 50
    text_encoder_kernel_size: int = 5
    plbert: AlbertConfig = field(default_factory=AlbertConfig)
    istftnet: VocoderConfig = field(default_factory=VocoderConfig)

    def __post_init__(self) -> None:
        # On a GPU an id outside the embedding table would take the whole worker down.
        if not all(0 <= symbol < self.n_token for symbol in self.vocab.values()):
            raise ValueError("vocab has an id outside n_token")

    @property
    def max_phonemes(self) -> int:
        """A boundary token goes at each end."""
        return self.plbert.max_position_embeddings - 2
