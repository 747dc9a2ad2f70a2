"""Models with every modality between them, whose output shows what a frontend passed on."""

import time
from dataclasses import dataclass
from typing import Annotated

import numpy as np
import torch
from msgspec import Meta

from mstar.graph import BadRequest, Model, Node, Options, Prompt, Voices
from mstar.layers import Step
from mstar.media import decode_audio, decode_image

SAMPLE_RATE, FRAME = 8000, 400
LEVELS = {"low": 0.25, "high": 0.5}


class Network(torch.nn.Module):
    def hum(self, batch):
        time.sleep(0.01)
        frames = [torch.full((FRAME,), level) for level in batch["carry"]]
        return Step(batch["carry"], items=frames)

    def paint(self, batch):
        if any(batch["poisoned"]):
            raise ValueError("a poisoned row")
        grain = (batch.noise(3).abs().clamp(max=3) * 8).to(torch.uint8).cpu().numpy()
        return [
            np.asarray(canvas) // 2 + row
            for canvas, row in zip(batch["canvas"], grain, strict=True)
        ]

    def act(self, batch):
        return [2 * state for state in batch["carry"]]

    def repeat(self, batch):
        return [window.items[0] for window in batch["feed"]]

    def invert(self, batch):
        return [-window.items[0] for window in batch["feed"]]


class StudioOptions(Options, kw_only=True):
    # Counts frames of speech, or steps of actions.
    max_output_tokens: Annotated[int, Meta(ge=1)] = 3
    voice: str | None = None
    width: int = 8
    height: int = 6
    robot_state: list[list[float]] | None = None
    fail_with: int | None = None
    # Painting then raises in the worker.
    poisoned: bool = False
    # The model then cuts its speech after two frames.
    runaway: bool = False


@dataclass(kw_only=True)
class StudioPrompt(Prompt):
    heard: str
    level: float
    canvas: np.ndarray
    options: StudioOptions


class Toy(Model):
    @classmethod
    def write_configs(cls, checkpoint, tiny):
        pass


class Studio(Toy):
    """Says what it was given, hums, tints a picture, and doubles a state at each step."""

    input_modalities = ("text", "image", "audio", "video")
    output_modalities = ("text", "audio", "image", "action")
    tasks = ("chat", "speech", "transcription")
    options_type = StudioOptions

    def declare(self):
        self.node = Node("node", lambda _: Network())
        self.hum, self.paint, self.act = map(self.node.walk, ("hum", "paint", "act"))
        self.repeat = self.node.walk("repeat")
        self.voices, self.sample_rate = Voices(list(LEVELS), "low"), SAMPLE_RATE

    def prepare(self, request, options):
        if options.fail_with:
            error = BadRequest("asked to fail")
            error.status = options.fail_with
            raise error
        heard, canvas = [], np.zeros((options.height, options.width, 3), np.uint8)
        for media in request.media:
            if media.modality == "image":
                canvas = np.array(decode_image(media))
                heard.append(f"{canvas.shape[1]}x{canvas.shape[0]} picture")
            elif media.modality == "audio":
                heard.append(f"{len(decode_audio(media, SAMPLE_RATE, 5))} samples")
            else:
                heard.append(f"{len(media.data)} bytes of video")
        return StudioPrompt(
            prompt_tokens=len(request.text.split()),
            heard=", ".join(filter(None, [*heard, request.text])),
            level=LEVELS[self.voices.resolve(options.voice)],
            canvas=canvas,
            options=options,
        )

    async def run(self, request, prompt):
        wanted, steps = request.output_modalities, prompt.options.max_output_tokens
        if "text" in wanted:
            request.output("text", prompt.heard)
        if "audio" in wanted:
            frames = request.stream("frames")
            if prompt.options.runaway:
                source, frames = frames, self.repeat.map(frames)
                self.hum.loop(prompt.level, limit=2, emit=source)
            else:
                self.hum.loop(prompt.level, limit=steps, emit=frames)
            request.output("audio", frames, sample_rate=SAMPLE_RATE)
        if "image" in wanted:
            poisoned = prompt.options.poisoned
            request.output("image", self.paint(canvas=prompt.canvas, poisoned=poisoned))
        if "action" in wanted:
            actions = request.stream("actions")
            state = np.array(prompt.options.robot_state or [[1]], np.float32)
            self.act.loop(state, limit=steps, emit=actions)
            request.output("action", actions)


class Painter(Studio):
    output_modalities = ("image",)
    tasks = ()


class Robot(Studio):
    """Has no surface but tensors."""

    output_modalities = ("action",)
    tasks = ()


class Mirror(Toy):
    """A live call that answers each frame of sound with its inverse."""

    input_modalities = output_modalities = ("audio",)
    client_streams = ("audio_in",)

    def declare(self):
        self.node = Node("node", lambda _: Network())
        self.invert = self.node.walk("invert")

    def prepare(self, request, options):
        return Prompt()

    def prepare_input(self, stream, part):
        if isinstance(part, str):
            raise BadRequest("this model takes no text")
        return [decode_audio(part, SAMPLE_RATE, 5)]

    async def run(self, request, prompt):
        inverse = self.invert.map(request.client_stream("audio_in"))
        request.output("audio", inverse, sample_rate=SAMPLE_RATE)
