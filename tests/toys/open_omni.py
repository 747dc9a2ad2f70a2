"""Qwen3-Omni with its frames on show."""

from mstar.model.qwen3_omni.model import Qwen3Omni


class Open(Qwen3Omni):
    output_modalities = ("text", "audio", "tensor")

    def speak(self, request, *arguments, **state):
        request.output("tensor", frames := super().speak(request, *arguments, **state))
        return frames
