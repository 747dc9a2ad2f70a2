"""`quantization: fp8`: each matrix that was stored plain is quantized to eight bits as it loads."""

from torch import Tensor

from mstar.layers import kernels, ops
from mstar.layers.quantization import fp8
from mstar.layers.quantization.base import LinearBase
from mstar.layers.quantization.packed import Codes, Matrix, PackedWeight, join
from mstar.layers.quantization.packed_method import PackedLinearMethod

# The size of the largest decode step that is captured, so that those keep their inputs exact.
_MOST_EXACT_TOKENS = 512
_OUTPUT_ALIGNMENT = 16


class Fp8LinearMethod(PackedLinearMethod):
    def __init__(self, layer: LinearBase) -> None:
        super().__init__(layer)
        # E4M3 in a head would cost more accuracy than in all the other layers together.
        self._integers = layer.role in ("head", "tied head")
        # Whether every part is E4M3 with one scale a row, as FP8 arithmetic needs.
        self._scales_rows = True

    def _convert(self, layer: LinearBase, matrix: Tensor | Codes) -> Matrix:
        # Experts have two matrices, which are quantized both or not at all.
        widths = [shape[-1] for shape in self._shapes.values()]
        if isinstance(matrix, Tensor) and fp8.can_quantize(matrix, *widths):
            matrix = fp8.quantize(matrix, self._integers)
        self._scales_rows &= isinstance(matrix, Codes) and matrix.groups is None
        return super()._convert(layer, matrix)

    def process_weights_after_loading(self, layer: LinearBase) -> None:
        """Some matrices are still plain: a tied head, and those that the model has changed."""
        if not self._runs and not (self.is_quantized and layer.like.is_cpu):
            names = ("gate_up", "down") if layer.role == "experts" else ("weight",)
            plain = {name: getattr(layer, name).data.to_dense() for name in names}
            self._shapes, run = {name: matrix.shape for name, matrix in plain.items()}, {}
            for name, matrix in plain.items():
                delattr(layer, name)
                layer.like = matrix.new_empty(0)
                experts = len(matrix) if matrix.ndim == 3 else 0
                run[name] = join([self._convert(layer, matrix.flatten(0, -2))], experts)
            self._hold(layer, [run])
        super().process_weights_after_loading(layer)

    def apply(
        self,
        layer: LinearBase,
        x: Tensor,
        bias: Tensor | None,
        gated: bool = False,
        prefetches: bool = True,
    ) -> Tensor:
        is_long = layer.quantizes_inputs and len(x) > _MOST_EXACT_TOKENS and self._scales_rows
        if is_long and not self._shapes["weight"][0] % _OUTPUT_ALIGNMENT:
            if x.is_cpu:
                x = fp8.fake_quantize_tokens(x)
            elif self._runs and kernels.fp8.has_fp8_tensor_cores(x.device):
                [weight] = self._runs[0].values()
                assert isinstance(weight, PackedWeight)
                out = kernels.fp8.scaled_mm(x, weight, bias)
                return ops.swiglu(out) if gated else out
        return super().apply(layer, x, bias, gated, prefetches)
