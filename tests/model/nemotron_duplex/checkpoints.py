"""A tiny checkpoint in the published layout, and what the makers' modules give for it.

The recording lists each tensor of their modules. Its values are drawn from its name.
"""

import json
import zlib
from functools import cache
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

from mstar.graph import Checkpoint
from mstar.model.nemotron_duplex.model import NemotronDuplex

RECORDING = Path(__file__).with_name("recording.npz")
START, END, PAD = 397, 398, 399
# Per call: its instructions, and its frames. The first prompt is read in two pieces.
CALLS = {"long": ("Answer briefly. " * 9, 24), "plain": ("", 11), "short": ("Hi", 3)}
# For the test of the talker's draws. In a call it takes the likeliest component, with no noise.
TOP_P, NOISE = 0.7, 0.5
# The makers' streaming decoder lags their whole one by this many samples, and so does ours.
LAG = 8


@cache
def recorded():
    return dict(np.load(RECORDING))


def drawn(name, *shape):
    values = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
    return torch.tensor(values, dtype=torch.float32)


def speech(call):
    """16-bit samples at 16 kHz, whose loudness comes and goes."""
    samples = CALLS[call][1] * 1280
    swell = np.sin(np.arange(samples) / 900) ** 2
    return (drawn(call, samples).numpy() * swell * 6000).astype(np.int16)


def weight(name, shape):
    if name.endswith("rvq_embs"):
        books = (f"tts_model.audio_codec.prvq.mus_list.{n}" for n in range(shape[0]))
        return torch.stack([weight(book, shape[1:]) for book in books])
    values = drawn(name, *shape)
    if len(shape) < 2:
        return 0.3 * values + name.endswith("weight")
    if name.endswith("lm_head.weight"):
        # So that turns begin and end.
        values[START:] *= torch.tensor([[1.5], [-3], [2.5]])
    is_table = any(part in name for part in ("embed_tokens", "latents", "mus_list", "_emb."))
    return values * (0.5 if is_table else values[0].numel() ** -0.5)


def write_tiny_configs(folder):
    checkpoint = Checkpoint(folder)
    NemotronDuplex.write_configs(checkpoint, tiny=True)
    config = checkpoint.read("config.json", dict)
    speaker = config["model"]["speech_generation"]["model"]
    speaker |= {"inference_top_p_or_k": 1, "inference_noise_scale": 0.0}
    # Scores as large as a trained model's, so that attention matters.
    speaker["tts_config"]["backbone_config"]["query_pre_attn_scalar"] = 40
    checkpoint.write("config.json", config)
    return config


def tensors():
    shapes = json.loads(str(recorded()["shapes"]))
    fixed = {name: torch.tensor(value) for name, value in recorded().items() if name in shapes}
    return {name: weight(name, shape) for name, shape in shapes.items()} | fixed


def write_tiny(folder):
    write_tiny_configs(folder)
    save_file(tensors(), folder / "model.safetensors")
    return folder
