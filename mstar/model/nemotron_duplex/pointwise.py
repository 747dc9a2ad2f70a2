"""Convolutions that are GEMMs, on tensors with the channels last."""

from collections.abc import Iterator

from torch import Tensor

from mstar.layers import Linear
from mstar.layers.loading.shard import Shard, Shards


class Pointwise(Linear):
    """A kernel of size 1 along each of `axes`."""

    def __init__(self, inputs: int, outputs: int, bias: bool, axes: int = 1) -> None:
        super().__init__(inputs, outputs, bias)
        self._saved_shape = (outputs, inputs, *[1] * axes)

    def shards(self, path: str) -> Shards:
        as_saved = Shard(self.weight.view(self._saved_shape), self._saved_shape)
        yield from (dict(super().shards(path)) | {f"{path}.weight": as_saved}).items()


class Upsample(Linear):
    """A transposed convolution whose kernel is its stride: each step becomes `rate` steps."""

    def __init__(self, inputs: int, outputs: int, rate: int) -> None:
        super().__init__(inputs, rate * outputs)
        self._saved_shape = (inputs, outputs, rate)

    def shards(self, path: str) -> Iterator[tuple[str, Shard]]:
        as_saved = self.weight.view(self._saved_shape[::-1]).permute(2, 1, 0)
        yield f"{path}.weight", Shard(as_saved, self._saved_shape)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x).view(len(x), -1, self._saved_shape[1])
