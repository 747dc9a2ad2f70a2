"""Hums, and gets stuck or takes its time when its text says so. Only its worker imports torch."""

import ctypes
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mstar.graph import Model, Node, Options, Prompt, Voices

RATE, FRAME = 8000, 80
# Names a file. If that exists, loading does what it says, and never ends.
GATE = "SLEEPER_GATE"
LONG_SECONDS = 2
_BUSY = f"import time\nend = time.time() + {LONG_SECONDS}\nwhile time.time() < end: pass"


def _hold_the_gil():
    """For good, and with no work: the second lock waits for the first."""
    libc, mutex = ctypes.PyDLL(None), ctypes.create_string_buffer(64)
    while True:
        libc.pthread_mutex_lock(mutex)


def _compute(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        pass


ACTS = {
    "block": lambda: time.sleep(1e6),
    "deadlock": _hold_the_gil,
    "spin": lambda: _compute(1e6),
    "compute": lambda: _compute(LONG_SECONDS),
    # As ninja does, it gives the compiler a process group of its own.
    "compile": lambda: subprocess.run([sys.executable, "-c", _BUSY], process_group=0, check=True),
    "compile for ever": lambda: subprocess.run(["sleep", "600"], process_group=0, check=True),
    "endless": lambda: time.sleep(0.01),
}


def _build(_):
    import torch

    from mstar.layers import Step

    class Network(torch.nn.Module):
        def hum(self, batch):
            for text in batch["carry"]:
                ACTS.get(text, int)()
            frames = [np.full(FRAME, 0.5, np.float32)] * len(batch)
            done = torch.tensor([text != "endless" for text in batch["carry"]])
            return Step(batch["carry"], items=frames, done=done)

    if (gate := Path(os.environ.get(GATE, "/nowhere"))).exists():
        act = gate.read_text()
        gate.unlink()
        ACTS[act]()
    return Network()


class SleeperOptions(Options, kw_only=True):
    voice: str | None = None


@dataclass(kw_only=True)
class Order(Prompt):
    text: str


class Sleeper(Model):
    output_modalities = ("audio",)
    tasks = ("speech",)
    options_type = SleeperOptions

    @classmethod
    def write_configs(cls, checkpoint, tiny):
        pass

    def declare(self):
        self.node = Node("node", _build)
        self.hum = self.node.walk("hum")
        self.voices, self.sample_rate = Voices(["low"], "low"), RATE

    def prepare(self, request, options):
        return Order(text=request.text)

    async def run(self, request, order):
        frames = request.stream("frames")
        self.hum.loop(order.text, limit=None, emit=frames)
        request.output("audio", frames, sample_rate=RATE)
