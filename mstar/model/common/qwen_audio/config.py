"""The sizes of Qwen's audio encoder, and how many tokens it makes of a clip."""

from msgspec import Struct

from mstar.graph import Attention

SAMPLE_RATE = 16_000
HOP = 160
# Three convolutions each halve the frames and the mel bins.
REDUCTION = 8


class LayerConfig(Struct, kw_only=True):
    """The sizes that it shares with Whisper's encoder, from which it descends."""

    d_model: int
    encoder_layers: int
    encoder_attention_heads: int
    encoder_ffn_dim: int
    num_mel_bins: int
    activation_function: str

    def attention(self) -> Attention:
        heads = self.encoder_attention_heads
        return Attention(name="encoder_attn", heads=heads, head_dim=self.d_model // heads)


class EncoderConfig(LayerConfig, kw_only=True):
    output_dim: int
    downsample_hidden_size: int
    n_window: int
    n_window_infer: int

    @property
    def slice_frames(self) -> int:
        """The convolutions see one slice at a time, and positions restart in each."""
        return 2 * self.n_window

    def token_count(self, frames: int) -> int:
        slices, rest = divmod(frames, self.slice_frames)
        return slices * reduced(self.slice_frames) + reduced(rest)

    def blocks(self, frames: int) -> list[int]:
        """The lengths of the runs of a clip's tokens that attend to each other."""
        size = self.n_window_infer // self.slice_frames * reduced(self.slice_frames)
        full, rest = divmod(self.token_count(frames), size)
        return [size] * full + [rest] * bool(rest)


def reduced(size: int) -> int:
    return -(-size // REDUCTION)
