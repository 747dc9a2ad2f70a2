"""Speaks each letter as a tone, a sentence at a time. "#" fails, and "~" never ends."""

import math
import time
from dataclasses import dataclass

import numpy as np
import torch

from mstar.graph import Model, Node, Options, Prompt, Voices, split_sentences
from mstar.layers import Step

RATE, LETTER = 24_000, 2400
LOUDNESS = {"soft": 0.2, "loud": 0.6}


def pitch(letter):
    return 200 + 10 * (ord(letter) % 32)


def tones(text, loudness=LOUDNESS["soft"], samples=LETTER):
    times = np.arange(samples) / RATE
    return np.concatenate([loudness * np.sin(math.tau * pitch(c) * times) for c in text])


class Mouth(torch.nn.Module):
    def spell(self, batch):
        rows = list(zip(batch["text"], batch.steps, strict=True))
        letters = [text[min(step, len(text) - 1)] for text, step in rows]
        done = [step + 1 >= len(text) and not text.endswith("~") for text, step in rows]
        if "~" in letters:
            time.sleep(0.01)
        return Step(letters, done=torch.tensor(done))

    def sing(self, batch):
        texts = ["".join(window.items) for window in batch["feed"]]
        if any("#" in text for text in texts):
            raise ValueError("lost its voice")
        return list(map(tones, texts, batch["loudness"], batch["samples"]))

    def say(self, batch):
        return list(map(tones, batch["text"]))


class SpeakerOptions(Options, kw_only=True):
    voice: str | None = None
    max_output_tokens: int | None = None
    # Each sentence is one call, with no loop.
    at_once: bool = False
    ahead: int = 3


class ActorOptions(SpeakerOptions, kw_only=True):
    speed: float = 1.0
    instructions: str = ""


@dataclass(kw_only=True)
class Script(Prompt):
    sentences: list[str]
    options: SpeakerOptions
    loudness: float
    samples: int = LETTER


class Speaker(Model):
    tasks = ("speech",)
    output_modalities = ("audio",)
    options_type = SpeakerOptions

    @classmethod
    def write_configs(cls, checkpoint, tiny):
        pass

    def declare(self):
        self.voices = Voices(list(LOUDNESS), "soft", {"onyx": "loud"})
        self.sample_rate = RATE
        self.mouth = Node("mouth", lambda _: Mouth())
        self.spell, self.sing, self.say = map(self.mouth.walk, ("spell", "sing", "say"))

    def prepare(self, request, options):
        return Script(
            prompt_tokens=len(request.text),
            sentences=split_sentences(request.text, 100),
            options=options,
            loudness=LOUDNESS[self.voices.resolve(options.voice)],
        )

    async def run(self, request, script):
        options = script.options
        async for _, text in request.pace(script.sentences, options.ahead):
            if options.at_once:
                audio = request.stream("audio")
                self.say(text=text, emit=audio)
            else:
                letters = request.stream("letters")
                self.spell.loop("", text=text, limit=options.max_output_tokens, emit=letters)
                audio = self.sing.map(letters, loudness=script.loudness, samples=script.samples)
            request.output("audio", audio, sample_rate=RATE)


class Actor(Speaker):
    """Has a speed of its own, and speaks its instructions first."""

    options_type = ActorOptions

    def prepare(self, request, options):
        script = super().prepare(request, options)
        script.sentences[:0] = split_sentences(options.instructions, 100)
        script.samples = round(LETTER / options.speed)
        return script


class Leo(Speaker):
    """It knows the voice that the docs' examples ask Orpheus for."""

    def declare(self):
        super().declare()
        self.voices = Voices(["leo"], "leo")

    def prepare(self, request, options):
        self.voices.resolve(options.voice)
        sentences = split_sentences(request.text, 100)
        return Script(prompt_tokens=1, sentences=sentences, options=options, loudness=0.5)
