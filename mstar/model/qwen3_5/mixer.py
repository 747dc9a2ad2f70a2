"""What the PyTorch and the Triton forms of Gated DeltaNet share."""

from typing import NamedTuple

from torch import Tensor

L2_EPS = 1e-6


class Mixer(NamedTuple):
    """A layer's sizes, and the weights that lie between its two GEMMs."""

    key_heads: int
    key_dim: int
    # [taps, channels], over the queries, keys and values.
    convolution: Tensor
    # Per value head.
    log_rate: Tensor
    rate_bias: Tensor
    # Per channel of a value.
    norm: Tensor
    eps: float
