"""Takes any file, and answers with as many large arrays as it is asked for. Its worker is idle."""

import asyncio
from dataclasses import dataclass

import numpy as np

from mstar.graph import Options, Prompt
from tests.toys.sleeper import Sleeper


class FloodOptions(Options, kw_only=True):
    arrays: int = 1
    kib: int = 1
    # The reply waits for `Flood.gate`.
    gated: bool = False


@dataclass(kw_only=True)
class Order(Prompt):
    options: FloodOptions


class Flood(Sleeper):
    input_modalities = ("text", "image")
    output_modalities = ("tensor",)
    tasks = ()
    options_type = FloodOptions

    def declare(self):
        super().declare()
        self.gate, self.sizes = asyncio.Event(), []

    def prepare(self, request, options):
        self.sizes.append(sum(len(media.data) for media in request.media))
        return Order(options=options)

    async def run(self, request, prompt):
        options = prompt.options
        if options.gated:
            await self.gate.wait()
        for _ in range(options.arrays):
            request.output("tensor", np.arange(options.kib * 256, dtype=np.float32))
