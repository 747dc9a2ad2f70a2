"""`quantization: fp8`: matrices load unquantized, and are then quantized to eight bits."""

import torch.nn.functional as F
from torch import Tensor, nn

from mstar.layers import kernels, ops
from mstar.layers.moe.ops import HeldExperts, Routes, run_experts
from mstar.layers.quantization import fp8
from mstar.layers.quantization.base import LinearBase, UnquantizedLinearMethod

# The size of the largest decode step that is captured, so that those keep their inputs exact.
_MOST_EXACT_TOKENS = 512
_OUTPUT_ALIGNMENT = 16


def _suits_fp8_gemm(layer: LinearBase, x: Tensor, outputs: int) -> bool:
    if not layer.quantizes_inputs or len(x) <= _MOST_EXACT_TOKENS or outputs % _OUTPUT_ALIGNMENT:
        return False
    return x.is_cpu or kernels.fp8.has_fp8_tensor_cores(x.device)


class Fp8LinearMethod(UnquantizedLinearMethod):
    """A CPU has no use for eight bits, so it keeps the same values in unquantized matrices."""

    def __init__(self, layer: LinearBase) -> None:
        self._names = ("gate_up", "down") if layer.role == "experts" else ("weight",)
        # E4M3 in a head would cost more accuracy than in all the other layers together.
        self._integers = layer.role in ("head", "tied head")
        # On a GPU, what has taken the place of each matrix.
        self._packed: list[fp8.QuantizedWeight] = []

    def process_weights_after_loading(self, layer: LinearBase) -> None:
        if self.is_quantized:
            return
        matrices = {name: layer.get_parameter(name).data.to_dense() for name in self._names}
        self.is_quantized = all(map(fp8.can_quantize, matrices.values()))
        for name, matrix in matrices.items() if self.is_quantized else ():
            delattr(layer, name)
            if matrix.is_cpu:
                values = fp8.fake_quantize(matrix, self._integers)
                layer.register_parameter(name, nn.Parameter(values, requires_grad=False))
            else:
                self._packed.append(fp8.QuantizedWeight(matrix, self._integers))
                layer.add_module(f"quantized_{name}", self._packed[-1])
        if not self._packed:
            super().process_weights_after_loading(layer)

    def apply(
        self,
        layer: LinearBase,
        x: Tensor,
        bias: Tensor | None,
        gated: bool = False,
        prefetches: bool = True,
    ) -> Tensor:
        if not self._packed:
            if self.is_quantized and _suits_fp8_gemm(layer, x, layer.weight.shape[0]):
                x = fp8.fake_quantize_tokens(x)
            return super().apply(layer, x, bias, gated, prefetches)
        [weight] = self._packed
        if kernels.gemm.suits(x, weight):
            upcoming = layer.next_weight() if prefetches else None
            return kernels.gemm.multiply(x, weight, bias, gated, upcoming)
        if _suits_fp8_gemm(layer, x, weight.shape[0]):
            out = kernels.fp8.scaled_mm(x, weight, bias)
        else:
            # Arithmetic sets the pace here, and cuBLAS is the best at that.
            out = F.linear(x, kernels.fp8.dequantize(weight, x.dtype), bias)
        return ops.swiglu(out) if gated else out

    def apply_experts(
        self, layer: LinearBase, x: Tensor, routes: Routes, first: int, total: int
    ) -> Tensor:
        if not self._packed:
            return super().apply_experts(layer, x, routes, first, total)
        gate_up, down = self._packed
        return run_experts(x, routes, HeldExperts(gate_up, down, first, total))

    def stored_weight(self, layer: LinearBase) -> Tensor:
        return self._packed[0].words if self._packed else layer.weight

    def plain_weight(self, layer: LinearBase) -> Tensor | None:
        return None if self.is_quantized else layer.weight
