"""A model that misbehaves on request."""

import time
from dataclasses import dataclass

import numpy as np
import torch

from mstar.graph import BadRequest, Model, Node, Options, Prompt
from mstar.layers import Step


class Network(torch.nn.Module):
    def echo(self, batch):
        faults = batch["fault"]
        time.sleep(0.2)
        if "forward" in faults:
            raise ValueError("a poisoned row")
        if "refusal" in faults:
            raise BadRequest("the node refuses this")
        rows = zip(faults, batch["data"], strict=True)
        return [object() if fault == "result" else data + 1 for fault, data in rows]

    def tick(self, batch):
        time.sleep(0.01)
        return Step(batch["carry"])


class FaultyOptions(Options, kw_only=True):
    fault: str = ""
    size: int = 4


@dataclass(kw_only=True)
class FaultyPrompt(Prompt):
    options: FaultyOptions


class Faulty(Model):
    output_modalities = ("tensor",)
    options_type = FaultyOptions

    @classmethod
    def write_configs(cls, checkpoint, tiny):
        pass

    def declare(self):
        self.first, self.second = (Node(name, lambda _: Network()) for name in ("first", "second"))
        self.echoes = [node.walk("echo") for node in (self.first, self.second)]
        self.tick = self.second.walk("tick")

    def prepare(self, request, options):
        if options.fault == "prepare":
            raise KeyError("a bug")
        return FaultyPrompt(options=options)

    async def run(self, request, prompt):
        fault = prompt.options.fault
        data = object() if fault == "input" else np.arange(prompt.options.size, dtype=np.float32)
        if fault in ("endless", "limit"):
            ticks = request.stream("ticks")
            self.tick.loop(data, emit=ticks, limit=6 / 2 if fault == "limit" else None)
            request.output("tensor", ticks)
            return
        for echo in self.echoes:
            data = echo(data=data, fault=fault)
        if fault == "program":
            raise ZeroDivisionError("a bug")
        request.output("tensor", data)
