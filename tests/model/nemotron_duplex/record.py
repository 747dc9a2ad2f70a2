"""Records what NeMo's modules give for the tiny checkpoint. vllm-omni carries a copy of them.

pip install --no-deps --target FOLDER vllm-omni==0.30.0 omegaconf==2.4.0
PYTHONPATH=FOLDER python -m tests.model.nemotron_duplex.record
"""

import copy
import importlib.util
import json
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from tokenizers import Tokenizer
from transformers.audio_utils import mel_filter_bank

from mstar.graph import Sampling
from mstar.sampling import metadata, sampler
from tests.model.nemotron_duplex import checkpoints
from tests.model.nemotron_duplex.checkpoints import CALLS, NOISE, TOP_P, drawn, speech, weight
from tests.model.nemotron_duplex.oracle import Language


def import_nemo():
    """Alone, since the package around it needs vLLM."""
    root = Path(importlib.util.find_spec("vllm_omni").origin).parent
    sys.path.append(str(root / "model_executor/models/nemotron_voicechat"))
    import transformers.generation.logits_process  # noqa: F401

    # It needs torchaudio for the mel filters alone.
    def filters(n_freqs, f_min, f_max, n_mels, sample_rate, norm, mel_scale):
        bank = mel_filter_bank(n_freqs, n_mels, f_min, f_max, sample_rate, norm, mel_scale)
        return torch.tensor(bank)

    nemo = importlib.import_module("nemo_vendored")
    for name in ("features", "audio_preprocessing"):
        module = importlib.import_module(f"nemo_vendored.asr.{name}")
        module.HAVE_TORCHAUDIO, module.torchaudio = True, mock.Mock()
        module.torchaudio.functional.melscale_fbanks = filters
    return nemo


def build_perception(nemo, config, width):
    from omegaconf import DictConfig

    given, modules = copy.deepcopy(config["stt"]["model"]["perception"]), "nemo.collections"
    given["preprocessor"]["_target_"] = f"{modules}.asr.modules.AudioToMelSpectrogramPreprocessor"
    given["encoder"] |= {
        "_target_": f"{modules}.asr.modules.ConformerEncoder",
        "feat_in": given["preprocessor"]["features"],
        "att_context_style": "chunked_limited",
    }
    connector = f"{modules}.speechlm2.modules.perception.IdentityConnector"
    given["modality_adapter"] = {"_target_": connector, "d_model": given["encoder"]["d_model"]}
    return nemo.AudioPerceptionModule(DictConfig(given | {"output_dim": width})).eval()


def build_speaker(nemo, config, folder):
    given = copy.deepcopy(config["speech_generation"])
    given["data"] |= {"source_sample_rate": 16_000, "frame_length": 0.08}
    model = given["model"]
    model |= {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<SPECIAL_12>"}
    model["pretrained_lm_name"] = str(folder / "tokenizer")
    model["codec_config"] |= {"groups": 1, "wav_to_token_ratio": 1764}
    uses = "audio_prompt_frozen_projection gated_fusion_for_text_audio bos_eos_emb subword_flag_emb"
    talker = model["tts_config"]
    talker |= {f"use_{name}": True for name in uses.split()}
    talker |= {"disable_eos_prediction": True, "random_target_masking": False}
    talker["context_hidden_size"] = None
    talker["cas_config"]["backbone_config"]["is_encoder_decoder"] = False
    speaker = nemo.DuplexEARTTS(given).eval()
    frames = int(given["data"]["audio_prompt_duration"] / 0.08)
    speaker.audio_prompt_latents["Aria"] = torch.zeros(1, frames, speaker.tts_model.hidden_size)
    return speaker


def fill(module, prefix, shapes, results):
    for name, tensor in module.state_dict().items():
        shapes[name := prefix + name] = list(tensor.shape)
        if not tensor.is_floating_point():
            results[name] = tensor
        elif ".preprocessor." not in name:
            tensor.copy_(weight(name, tensor.shape))


def speak(speaker, tokens, hush=False):
    """As the makers' streaming wrapper does, but for its sound, which is decoded whole."""
    speaker.set_init_inputs(speaker_name="Aria")
    opening = speaker.get_init_inputs(B=1)
    cache = speaker.tts_model(**opening, use_cache=True, guidance_enabled=True).past_key_values
    last, codes, states, idle = opening["code"][:, -1:], [], [], True
    hook = speaker.tts_model.backbone.register_forward_hook(lambda *io: states.append(io[2][0]))
    for token in torch.tensor(tokens)[:, None, None]:
        code, cache = speaker.infer_codes_one_step(
            token, None, token >= 0, last, cache, True, speaker._get_generation_config(True)
        )
        codes.append(code)
        hushed = hush and idle and token == speaker.text_pad_id
        last = speaker.codec_silence_tokens.expand_as(code) if hushed else code
        idle = token == speaker.text_eos_id or (idle and token != speaker.text_bos_id)
    hook.remove()
    return torch.cat(codes, dim=1), torch.cat(states, dim=1).transpose(0, 1)


def draw_latents(nemo, speaker):
    states, noise = drawn("states", 16, 2, speaker.tts_model.hidden_size), drawn("noise", 16, 16)
    rows = torch.tensor(
        [metadata.describe(Sampling(), 0, seed, 0).tolist() for seed in range(16)]
    ).int()
    with mock.patch.object(
        nemo.ear_tts_model, "gumbel_like", lambda x: sampler._gumbel(rows, x.shape[2])[:, None]
    ):
        mean, logs = speaker.tts_model.mog_head.infer(torch.cat(states.split(1, 1)), 0.2, TOP_P)
    return (mean + logs.exp() * noise[:, None] * NOISE)[:, 0]


@torch.no_grad()
def record(folder):
    nemo, config = import_nemo(), checkpoints.write_tiny_configs(folder)["model"]
    language, speaker = Language(folder), build_speaker(nemo, config, folder)
    perception = build_perception(nemo, config, language.embed.shape[1])
    shapes, results = dict(language.shapes), {}
    fill(perception, "stt_model.perception.", shapes, results)
    fill(speaker, "tts_model.", shapes, results)
    speaker.codec_silence_tokens.copy_(speaker.get_codec_silence_frame())
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer/tokenizer.json"))
    for call, (instructions, frames) in CALLS.items():
        sound = torch.tensor(speech(call))[None] / 32_768
        heard = perception(sound, torch.tensor([sound.shape[1]]))[0][0, :frames]
        said = language.answer(tokenizer.encode(instructions).ids, heard)
        codes, states = speak(speaker, [text for text, _ in said])
        results |= {f"{call}.heard": heard, f"{call}.said": said, f"{call}.codes": codes[0]}
        results[f"{call}.talker_states"] = states
        results[f"{call}.hushed_codes"] = speak(speaker, [text for text, _ in said], True)[0][0]
        results[f"{call}.sound"] = speaker.audio_codec.decode(codes)[0][0, 0]
    cache = nemo.ear_tts_vae_codec.CausalConv1dCache()
    pieces = [speaker.audio_codec.decode(code, cache=cache)[0] for code in codes.split(1, 1)]
    results["short.streamed"] = torch.cat(pieces, dim=2)[0, 0]
    results |= {"latents": draw_latents(nemo, speaker), "shapes": json.dumps(shapes)}
    np.savez_compressed(checkpoints.RECORDING, **{k: np.asarray(v) for k, v in results.items()})


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        record(Path(scratch))
