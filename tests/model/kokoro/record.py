"""Records what the makers' `kokoro` package gives for the tiny checkpoint.

pip install --no-deps kokoro==0.9.4 loguru
python -m tests.model.kokoro.record
"""

import importlib.util
import json
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import torch

from mstar.model.kokoro.config import WEIGHTS_FILE
from mstar.model.kokoro.spectra import normal_noise
from tests.model.kokoro.checkpoints import (
    CASES,
    RECORDING,
    SEED,
    tiny_config,
    tiny_voice,
    write_tiny,
)


def build(config):
    # The package's __init__ imports spaCy, which the model does not need.
    sys.modules["kokoro"] = importlib.util.module_from_spec(importlib.util.find_spec("kokoro"))
    from kokoro.istftnet import AdainResBlk1d
    from kokoro.model import KModel

    with mock.patch("torch.load", return_value={}):
        model = KModel("hexgrad/Kokoro-82M", config, WEIGHTS_FILE)
    # It fixes these widths for a hidden_dim of 512. Here they shrink with it.
    text, style, decoder = config["hidden_dim"], config["style_dim"], model.decoder
    inputs, last = 2 * text + text // 8 + 2, config["istftnet"]["upsample_initial_channel"]
    decoder.encode = AdainResBlk1d(text + 2, 2 * text, style)
    for index in range(3):
        decoder.decode[index] = AdainResBlk1d(inputs, 2 * text, style)
    decoder.decode[3] = AdainResBlk1d(inputs, last, style, upsample=True)
    decoder.asr_res[0] = torch.nn.utils.weight_norm(torch.nn.Conv1d(text, text // 8, 1))
    decoder.generator.stft.window = torch.hann_window(config["istftnet"]["gen_istft_n_fft"])
    return model.eval()


def load(model, folder):
    for part, saved in torch.load(folder / WEIGHTS_FILE, weights_only=True).items():
        plain = {name.removeprefix("module."): tensor for name, tensor in saved.items()}
        getattr(model, part).load_state_dict(plain, strict=False)


def speak(model, phonemes, voice, speed):
    generator = model.decoder.generator
    mix, transform = generator.m_source.l_linear.weight[0], generator.stft.transform

    def same_noise(like):
        key = torch.tensor(hash((SEED, 0)))
        return normal_noise(key, torch.arange(like.shape[1]))[None, :, None] * mix / mix.norm()

    def settled(signal):
        # The first window's angles are 0 or ±π, and rounding alone picks the sign.
        magnitudes, angles = transform(signal)
        angles[..., 0].abs_()
        return magnitudes, angles

    # It takes the first 128 numbers of a voice for one style, and the rest for the other.
    timbre, manner = voice[len(phonemes) - 1].double().chunk(2, 1)
    style = torch.cat([torch.nn.functional.pad(timbre, (0, 128 - timbre.shape[1])), manner], 1)
    narrow = model.decoder.register_forward_pre_hook(lambda _, given: (*given[:3], timbre))
    noise = mock.patch("torch.randn_like", same_noise)
    with narrow, noise, mock.patch.object(generator.stft, "transform", settled):
        return model(phonemes, style, speed).numpy()


def main():
    # In float32 its tone's phase is off by hundredths of a radian within a second.
    torch.set_default_dtype(torch.float64)
    with tempfile.TemporaryDirectory() as name:
        model = build(tiny_config(folder := Path(name)))
        # The published weights lack the instance norms' own gains, which stay at one.
        shapes = {n: list(p.shape) for n, p in model.named_parameters() if ".norm." not in n}
        write_tiny(folder, shapes)
        load(model, folder)
    audio = {}
    for index, (phonemes, blend, speed) in enumerate(CASES):
        voice = sum(weight * tiny_voice(name) for name, weight in blend.items())
        samples = speak(model, phonemes, voice / sum(blend.values()), speed)
        assert np.abs(samples).max() < 1
        audio[f"audio{index}"] = (samples * 32767).round().astype(np.int16)
    np.savez_compressed(RECORDING, shapes=json.dumps(shapes), **audio)


if __name__ == "__main__":
    main()
