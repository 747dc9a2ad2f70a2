"""Calls fed live by their clients, in the manner of a duplex voice model."""

from dataclasses import dataclass

import numpy as np
import torch

from mstar.graph import BadRequest, Model, Node, Options, Prompt
from mstar.layers import Step
from mstar.media import SoundFrames, decode_audio
from mstar.model.common.decoder.config import DecoderConfig
from mstar.model.common.decoder.network import Decoder

# A frame this loud hangs up.
LOUD = 0.9
# The echo's sound.
RATE, FRAME, MAX_FRAMES = 8000, 80, 2000


class Ear(torch.nn.Module):
    def encode(self, batch):
        return [2 * window.items[0] for window in batch["feed"]]


class Network(Decoder):
    def listen(self, batch):
        frames = torch.stack([window.items[0] for window in batch["feed"]])
        carried = torch.tensor(batch["carry"], device=batch.device)
        hidden = self.transform(frames + carried[:, None], batch.attention("attn"))
        counts = [carry + 1 for carry in batch["carry"]]
        return Step(counts, items=hidden, done=frames.mean(1) > 2 * LOUD)

    def recall(self, batch):
        return self.transform(self.embed_tokens.weight[[0] * len(batch)], batch.attention("attn"))


class Listener(Model):
    input_modalities = ("audio",)
    output_modalities = ("tensor",)
    client_streams = ("audio_in",)

    def declare(self):
        config = self.config = self.checkpoint.read("config.json", DecoderConfig)
        names = {"^": "model.", "model.lm_head": "lm_head"}
        self.ear = Node("ear", lambda _: Ear())
        self.LLM = Node("LLM", lambda w: w.load(Network(config), names), [config.attention()])
        self.stream_limits["audio_in"] = 1000
        self.encode = self.ear.walk("encode")
        self.listen, self.recall = self.LLM.walk("listen"), self.LLM.walk("recall")

    def prepare(self, request, options):
        return Prompt()

    def prepare_input(self, stream, part):
        return list(decode_audio(part, 16_000, 10).reshape(-1, self.config.hidden_size))

    async def run(self, request, prompt):
        kv, states = request.sequence("kv_cache"), request.stream("states")
        frames = self.encode.map(request.client_stream("audio_in"))
        request.output("tensor", states)
        if await self.listen.loop(0, kv.segment(1), feed=frames, emit=states):
            request.output("tensor", self.recall(kv.segment(1)))


class Wall(torch.nn.Module):
    def reflect(self, batch):
        rows = zip(batch["feed"], batch["carry"], strict=True)
        return Step(batch["carry"], items=[np.tile(-w.items[0], times) for w, times in rows])


class EchoOptions(Options, kw_only=True):
    # Counts frames.
    max_output_tokens: int | None = None
    times: int = 1


@dataclass(kw_only=True)
class EchoPrompt(Prompt):
    text: str
    options: EchoOptions


class Echo(Model):
    """Answers each frame with its inverse, `times` over, and repeats any text."""

    input_modalities = output_modalities = ("audio", "text")
    client_streams = ("audio_in", "text_in")
    options_type = EchoOptions

    @classmethod
    def write_configs(cls, checkpoint, tiny):
        pass

    def declare(self):
        self.wall = Node("wall", lambda _: Wall())
        self.reflect = self.wall.walk("reflect")
        self.stream_limits["audio_in"] = MAX_FRAMES

    def prepare(self, request, options):
        return EchoPrompt(text=request.text, options=options)

    def stream_for(self, part):
        return "text_in" if isinstance(part, str) else "audio_in"

    def open_input(self, stream):
        return SoundFrames(RATE, FRAME) if stream == "audio_in" else None

    def prepare_input(self, stream, part):
        if not isinstance(part, str):
            raise BadRequest("this stream takes text")
        return [part]

    async def run(self, request, prompt):
        sound, echo = request.client_stream("audio_in"), request.stream("echo")
        options = prompt.options
        self.reflect.loop(options.times, feed=sound, emit=echo, limit=options.max_output_tokens)
        if "audio" in request.output_modalities:
            request.output("audio", echo, sample_rate=RATE)
        if "text" in request.output_modalities:
            request.output("text", prompt.text)
            request.output("text", request.client_stream("text_in"))


class Counter(Echo):
    """A recogniser that says for how long a recording is loud, and how long it is."""

    output_modalities = ("text",)
    client_streams = ()
    tasks = ("transcription",)

    def prepare(self, request, options):
        loud = decode_audio(request.media[0], 16_000, 60) > 0.15
        return EchoPrompt(text=f"{round(loud.sum() / 16)} ms in {len(loud) // 16}", options=options)

    async def run(self, request, prompt):
        request.output("text", prompt.text)
