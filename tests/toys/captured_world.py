"""V-JEPA 2-AC with a worker that replays stand-ins for CUDA graphs."""

from mstar.model.vjepa2_ac.model import VJepa2AC


class Captured(VJepa2AC):
    def declare(self):
        super().declare()
        self.load, self.video_encoder.build = self.video_encoder.build, self.build

    def build(self, weights):
        from tests.support.graphs import stand_in_for_cuda_graphs

        stand_in_for_cuda_graphs()
        return self.load(weights)
