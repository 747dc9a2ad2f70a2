"""The `snac` package as an oracle, with the noise that our decoder would draw."""

import warnings
from unittest import mock

import torch

from mstar.graph import Checkpoint
from mstar.layers import Weights
from mstar.model.orpheus.config import SnacConfig
from mstar.model.orpheus.model import Orpheus
from mstar.model.orpheus.snac import load_snac
from mstar.processing.presets import read_preset

with warnings.catch_warnings(action="ignore"):
    import snac

SNAC_24KHZ = read_preset(Orpheus, "random")["snac/config.json"]


class Codec:
    """Writes a checkpoint in the published layout to the subfolder "snac"."""

    def __init__(self, folder, **sizes):
        self._checkpoint = Checkpoint(folder)
        self._checkpoint.write("snac/config.json", SNAC_24KHZ | sizes)
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self._oracle = snac.SNAC(**SNAC_24KHZ | sizes).requires_grad_(False).eval()
            for name, parameter in self._oracle.named_parameters():
                if name.endswith(("alpha", "original0")):
                    parameter.mul_(torch.empty_like(parameter).uniform_(0.7, 1.5))
        torch.save(self._oracle.state_dict(), folder / "snac" / "pytorch_model.bin")
        self._ours = self.load(4)

    def load(self, chunk_frames):
        config = self._checkpoint.read("snac/config.json", SnacConfig)
        weights = Weights(self._checkpoint, torch.device("cpu"), torch.float32)
        return load_snac(config, chunk_frames, weights).requires_grad_(False)

    def decode(self, tokens, seed):
        """All the whole frames at once."""
        frames = len(tokens) // 7
        if not frames:
            return torch.empty(0)
        codes = torch.tensor(tokens[: 7 * frames]).view(-1, 7) - 128266 - 4096 * torch.arange(7)
        levels = [codes[:, places].reshape(1, -1) for places in ([0], [1, 4], [2, 3, 5, 6])]
        noises = [
            self._ours.noise(torch.tensor([[seed, 0]]), layer, steps, frames)[:, None]
            for layer, steps in enumerate((32, 256, 1024, 2048))
        ]
        with mock.patch("torch.randn", side_effect=noises), torch.jit.optimized_execution(False):
            return self._oracle.decode(levels).flatten()
