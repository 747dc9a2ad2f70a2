"""Qwen3-TTS with its frames on show."""

from mstar.model.qwen3_tts.model import Qwen3TTS


class Open(Qwen3TTS):
    output_modalities = ("audio", "tensor")

    def speak(self, request, *arguments, **state):
        frames = super().speak(request, *arguments, **state)
        if "tensor" in request.output_modalities:
            request.output("tensor", frames)
        return frames


class Captured(Open):
    """Its worker replays stand-ins for CUDA graphs."""

    def declare(self):
        super().declare()
        self.load, self.Talker.build = self.Talker.build, self.build

    def build(self, weights):
        from tests.support.graphs import stand_in_for_cuda_graphs

        stand_in_for_cuda_graphs()
        return self.load(weights)
