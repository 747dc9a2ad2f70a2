"""The parts of a V-JEPA 2 checkpoint's config files that we use."""

from typing import Literal, NamedTuple

from msgspec import Struct

from mstar.graph import Attention, Checkpoint, PixelSettings, StartupError


class StackSizes(NamedTuple):
    layers: int
    width: int
    heads: int
    inner_width: int

    @property
    def head_dim(self) -> int:
        return self.width // self.heads

    def attention(self, name: str) -> Attention:
        return Attention(name=name, heads=self.heads, head_dim=self.head_dim)


class VJepa2Config(Struct, kw_only=True):
    """The defaults are those of ViT-L."""

    crop_size: int = 256
    patch_size: int = 16
    tubelet_size: int = 2
    frames_per_clip: int = 64
    in_chans: Literal[3] = 3
    hidden_size: int = 1024
    num_hidden_layers: int = 24
    num_attention_heads: int = 16
    mlp_ratio: float = 4.0
    hidden_act: str = "gelu"
    qkv_bias: bool = True
    layer_norm_eps: float = 1e-6
    pred_hidden_size: int = 384
    pred_num_hidden_layers: int = 12
    pred_num_attention_heads: int = 12
    pred_mlp_ratio: float = 4.0
    pred_num_mask_tokens: int = 10

    @property
    def side(self) -> int:
        """In patches."""
        return self.crop_size // self.patch_size

    @property
    def tokens_per_step(self) -> int:
        return self.side**2

    @property
    def shortest_edge(self) -> int | None:
        """What a frame is scaled to before its centre is cut out."""
        return int(self.crop_size * 256 / 224)

    @property
    def encoder(self) -> StackSizes:
        width, heads = self.hidden_size, self.num_attention_heads
        return StackSizes(self.num_hidden_layers, width, heads, int(width * self.mlp_ratio))

    @property
    def predictor(self) -> StackSizes:
        width, heads = self.pred_hidden_size, self.pred_num_attention_heads
        inner_width = int(width * self.pred_mlp_ratio)
        return StackSizes(self.pred_num_hidden_layers, width, heads, inner_width)


class Normalisation(PixelSettings, kw_only=True):
    image_mean: float | tuple[float, float, float] = (0.485, 0.456, 0.406)
    image_std: float | tuple[float, float, float] = (0.229, 0.224, 0.225)
    crop_size: int | dict[str, int] | None = None
    do_resize: Literal[True] = True
    do_center_crop: Literal[True] = True
    # Pillow's number for bilinear.
    resample: Literal[2] = 2


def read_normalisation(checkpoint: Checkpoint, config: VJepa2Config) -> Normalisation:
    found, side = checkpoint.processor("video_processor", Normalisation), config.crop_size
    if found.crop_size not in (None, side, {"height": side, "width": side}):
        raise StartupError(
            f"the video processor in {checkpoint.folder} has the crop_size {found.crop_size}, "
            f"and config.json has {side}"
        )
    return found
