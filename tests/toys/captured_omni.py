"""Qwen3-Omni whose Talker's worker replays stand-ins for CUDA graphs."""

from mstar.model.qwen3_omni.model import Qwen3Omni


class Captured(Qwen3Omni):
    def declare(self):
        super().declare()
        self.load, self.Talker.build = self.Talker.build, self.build

    def build(self, weights):
        from mstar.layers.quantization import base
        from tests.support.graphs import _as_one_kernel, stand_in_for_cuda_graphs

        stand_in_for_cuda_graphs()
        base.run_experts = _as_one_kernel(base.run_experts)
        return self.load(weights)
