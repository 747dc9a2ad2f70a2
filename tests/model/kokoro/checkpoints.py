"""Kokoro checkpoints in the published layout: a tiny one, and the real one from its ONNX export."""

import json
import re
import zlib
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch

from mstar.graph import Checkpoint
from mstar.model.kokoro.config import WEIGHTS_FILE
from mstar.model.kokoro.model import Kokoro

RECORDING = Path(__file__).with_name("recording.npz")
EXPORT = "onnx-community/Kokoro-82M-v1.0-ONNX"
VOICES = ("af_heart", "bm_fable", "ef_dora", "jf_alpha")
SEED = 7
# Phonemes, each voice's weight, and speed.
CASES = [
    ("ðə kwˈɪk bɹˈWn fˈɑks", {"af_heart": 1}, 1.0),
    ("ˈO!", {"bm_fable": 1}, 0.5),
    ("a", {"jf_alpha": 1}, 4.0),
    ("wˈʌn, tˈu, θɹˈi, fˈɔɹ, fˈIv, sˈɪks", {"af_heart": 3, "ef_dora": 1}, 1.7),
]


def tiny_config(folder):
    Kokoro.write_configs(Checkpoint(folder), tiny=True)
    config = Checkpoint(folder).read("config.json", dict)
    # With the published count of layers, the weights have the published names.
    config |= {"n_layer": 3, "n_mels": 80, "dropout": 0.2, "multispeaker": True}
    Checkpoint(folder).write("config.json", config)
    return config


def recorded_shapes():
    """The names and shapes of the weights, as the makers' modules have them."""
    return json.loads(str(np.load(RECORDING)["shapes"]))


def made_up(name, shape):
    """Fixed by the name, so that the recording need not hold any weight."""
    draw = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
    if re.search(r"weight_g|alpha|gamma|Norm.weight|norm.weight", name):
        draw = 1 + 0.2 * draw
    else:
        draw *= np.prod(shape[1:]) ** -0.5 if shape[1:] else 0.2
    if re.search(r"noise_convs.*weight", name):
        # These read angles, which rounding can tip from π to -π. That must stay a small matter.
        draw[:, 11:] *= 0.002
    scale, shift = {
        "predictor.duration_proj.linear_layer.weight": (3, 0),
        "predictor.duration_proj.linear_layer.bias": (1, -3.3),
        # The pitch falls on both sides of the threshold for voicing.
        "predictor.F0_proj.weight": (20, 0),
        "predictor.F0_proj.bias": (1, 15),
        "decoder.F0_conv.weight_g": (0.05, 0),
        # The samples stay within full scale.
        "decoder.generator.conv_post.weight_g": (0.15, 0),
        "decoder.generator.conv_post.bias": (1, -1.5),
    }.get(name, (1, 0))
    return torch.from_numpy(draw * scale + shift).float()


def tiny_voice(name):
    return 4 * made_up(name, (510, 1, 16))


def save(folder, tensors, voices):
    parts = defaultdict(dict)
    for name, tensor in tensors.items():
        part, _, rest = name.partition(".")
        parts[part][f"module.{rest}"] = tensor
    torch.save(dict(parts), folder / WEIGHTS_FILE)
    (folder / "voices").mkdir()
    for name, voice in voices.items():
        torch.save(voice, folder / "voices" / f"{name}.pt")


def write_tiny(folder, shapes=None):
    tiny_config(folder)
    tensors = {name: made_up(name, shape) for name, shape in (shapes or recorded_shapes()).items()}
    save(folder, tensors, {name: tiny_voice(name) for name in VOICES})


def write_real(folder, voice_file):
    import onnx
    from huggingface_hub import hf_hub_download

    vocab = json.loads(Path(hf_hub_download(EXPORT, "tokenizer.json")).read_bytes())["model"][
        "vocab"
    ]
    Checkpoint(folder).write("config.json", {"vocab": {s: i for s, i in vocab.items() if i}})
    exported = _exported_weights(onnx.load(hf_hub_download(EXPORT, "onnx/model.onnx")).graph)
    tensors = {}
    for name in recorded_shapes():
        if not name.startswith("bert.pooler."):
            weight = exported[re.sub("weight_[gv]$", "weight", name)]
            is_length = name.endswith("weight_g")
            tensors[name] = weight.norm(dim=(1, 2), keepdim=True) if is_length else weight
    voice = torch.from_numpy(np.fromfile(voice_file, np.float32)).view(510, 1, 256)
    save(folder, tensors, {voice_file.stem: voice})


def _exported_weights(graph):
    from onnx.numpy_helper import to_array

    stored = {tensor.name: torch.tensor(to_array(tensor)) for tensor in graph.initializer}
    weights = {name.partition(".")[2]: tensor for name, tensor in stored.items()}
    # These weights lost their names in the export, so they take that of the node that uses them.
    for node in graph.node:
        if len(node.input) < 2 or (weight := stored.get(node.input[1])) is None:
            continue
        module = ".".join(node.name.split("/")[2:-1])
        module = re.sub(r"(cnn\.\d|asr_res)\.\1", r"\1", module)
        module = re.sub(r"^(?=F0|N|shared)", "predictor.", module)
        if node.op_type in ("Conv", "ConvTranspose"):
            weights[f"{module}.weight"] = weight
        elif node.op_type == "MatMul":
            weights[f"{module}.weight"] = weight.T.contiguous()
        elif node.op_type == "LSTM":
            tables = (weight, stored[node.input[2]], *stored[node.input[3]].chunk(2, 1))
            kinds = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
            for kind, both_ways in zip(kinds, tables, strict=True):
                for suffix, table in zip(("l0", "l0_reverse"), both_ways, strict=True):
                    i, o, f, c = table.chunk(4)
                    weights[f"{module}.{kind}_{suffix}"] = torch.cat([i, f, c, o])
    return weights
