"""What the expert kernels take: each token's experts, and the weights that this rank holds."""

from typing import NamedTuple

from torch import Tensor

from mstar.layers.quantization.fp8 import QuantizedWeight

NO_EXPERT = -1


class Routes(NamedTuple):
    """Both are [tokens, top_k]."""

    # int32. A token's experts all differ, unless they are `NO_EXPERT`.
    experts: Tensor
    # float32
    weights: Tensor


class HeldExperts(NamedTuple):
    """The run of a layer's `total` experts that begins at `first`."""

    # [experts, 2 * inner, width]
    gate_up: Tensor | QuantizedWeight
    # [experts, width, inner]
    down: Tensor | QuantizedWeight
    first: int
    total: int
