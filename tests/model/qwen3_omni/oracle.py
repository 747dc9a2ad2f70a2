"""A tiny Qwen3-Omni that transformers writes in the published layout, and what it replies."""

import contextlib
import io
import json
from dataclasses import dataclass
from fractions import Fraction
from types import SimpleNamespace

import numpy as np
import torch

from mstar.graph import Checkpoint, Tokenizer
from mstar.media import decode_audio, decode_image, decode_video
from mstar.model.qwen3_omni.model import Qwen3Omni
from mstar.protocol import Media

MARKS = {kind: f"<|{kind}_pad|>" for kind in ("image", "audio", "video")}
FRAME_AREAS = {"shortest_edge": 128 * 32 * 32, "longest_edge": 768 * 32 * 32}


@dataclass
class Reply:
    prompt_tokens: int
    tokens: list[int]
    samples: np.ndarray


@dataclass
class Heard:
    """What the engine replied."""

    tokens: list[int]
    text: str
    samples: np.ndarray
    chunks: list


async def ask(engine, request):
    chunks = [chunk async for chunk in engine.generate(request)]
    pcm = b"".join(chunk.data for chunk in chunks if chunk.modality == "audio")
    tokens, text = [t for c in chunks for t in c.token_ids], "".join(c.text for c in chunks)
    return Heard(tokens, text, np.frombuffer(pcm, "<i2") / 32767, chunks)


def film(pictures, sound, rate=10):
    """A video with a sound track at 16 kHz."""
    import av

    file = io.BytesIO()
    with av.open(file, "w", "matroska") as container:
        seen = container.add_stream("libx264", Fraction(rate))
        heard = container.add_stream("pcm_s16le", 16_000, layout="mono")
        seen.width, seen.height = pictures[0].size
        for number, picture in enumerate(pictures):
            frame = av.VideoFrame.from_image(picture)
            frame.pts = number
            container.mux(seen.encode(frame))
        frame = av.AudioFrame.from_ndarray(np.int16(sound * 32767)[None], "s16", "mono")
        frame.sample_rate, frame.pts = 16_000, 0
        container.mux([*seen.encode(), *heard.encode(frame), *heard.encode()])
    return file.getvalue()


class Oracle:
    def __init__(self, folder):
        import transformers

        self.folder = folder
        Qwen3Omni.write_configs(Checkpoint(folder), tiny=True)
        config = transformers.Qwen3OmniMoeConfig(**json.loads((folder / "config.json").read_text()))
        self.model = model = transformers.Qwen3OmniMoeForConditionalGeneration(config)
        # Stock initialisation leaves norms at one and biases at zero, which would hide mistakes.
        generator = torch.Generator().manual_seed(0)
        for name, parameter in model.requires_grad_(False).eval().named_parameters():
            if parameter.ndim == 1:
                parameter.normal_(float(name.endswith("weight")), 0.2, generator=generator)
            else:
                inputs = parameter.shape[-1] if "experts" in name else parameter[0].numel()
                gain = 0.7 if name.startswith("code2wav.decoder") else 1.5
                std = 1.0 if "embed_tokens" in name or "_embedding" in name else gain * inputs**-0.5
                parameter.normal_(0, std, generator=generator)
        # Quiet enough not to clip, and likely enough to end by itself.
        for parameter in model.code2wav.decoder[-1].parameters():
            parameter.mul_(0.1)
        model.talker.codec_head.weight[config.talker_config.codec_eos_token_id] *= 1.5
        model.save_pretrained(folder, max_shard_size="3MB")
        # Its Talker would otherwise raise on a prompt with sound.
        model.talker.config.audio_config = config.thinker_config.audio_config
        self.tokenizer = Tokenizer(Checkpoint(folder))
        self._pictures = transformers.Qwen2VLImageProcessorPil.from_pretrained(
            folder, patch_size=16
        )
        self._frames = transformers.Qwen2VLImageProcessorPil(
            size=FRAME_AREAS, patch_size=16, image_mean=[0.5] * 3, image_std=[0.5] * 3
        )
        self._spectra = transformers.WhisperFeatureExtractor(feature_size=128)

    def reply(self, messages, tokens, frames, voice="ethan", words=None, **video):
        """With `words`, the Thinker is made to write those."""
        ids, inputs = self._inputs(messages, **video)
        end = self.model.config.im_end_token_id
        if words:
            forced = [*words, end]
            inputs["thinker_prefix_allowed_tokens_fn"] = lambda _, sofar: [
                forced[len(sofar) - len(ids)]
            ]
        # It speaks all but the last token that it drew, and decodes all but the last frame.
        sequences, samples = self.model.generate(
            torch.tensor([ids]),
            attention_mask=torch.ones(1, len(ids), dtype=torch.long),
            speaker=voice,
            thinker_do_sample=False,
            thinker_eos_token_id=end,
            thinker_max_new_tokens=tokens + 1,
            talker_do_sample=False,
            talker_max_new_tokens=frames + 1,
            **inputs,
        )
        return Reply(len(ids), sequences[0, len(ids) : -1].tolist(), samples.flatten().numpy())

    def scores_of(self, model, messages, tokens, frames):
        """The logits behind each of these tokens, and then behind each code, in that order."""
        ids, inputs = self._inputs(messages)
        if "input_features" in inputs:
            inputs["input_features"] = inputs["input_features"].to(model.dtype)
        scores, talker = [], model.talker
        # It samples one token and one code more than it uses.
        script = [*tokens, None, *(code for frame in frames for code in frame), None]

        def follow_script(_module, _inputs, logits):
            if (choice := script.pop(0)) is not None:
                scores.append(logits[0, -1].float())
            return torch.full_like(logits, -1e4).index_fill(-1, torch.tensor(choice or 0), 1)

        with contextlib.ExitStack() as hooks:
            for head in (model.thinker.lm_head, talker.codec_head, *talker.code_predictor.lm_head):
                hooks.enter_context(head.register_forward_hook(follow_script))
            model.generate(
                torch.tensor([ids]),
                attention_mask=torch.ones(1, len(ids), dtype=torch.long),
                speaker="ethan",
                thinker_do_sample=False,
                thinker_max_new_tokens=len(tokens) + 1,
                talker_do_sample=False,
                talker_max_new_tokens=len(frames) + 1,
                **inputs,
            )
        assert not script
        return scores

    def _inputs(self, messages, video_fps=2, use_audio_in_video=False):
        from transformers import Qwen3OmniMoeProcessor
        from transformers.models.qwen3_omni_moe import processing_qwen3_omni_moe as processing

        text, done = self.tokenizer.render_chat(messages, typed_parts=True), ""
        found = {name: [] for name in ("pixel_values", "image_grid_thw", "pixel_values_videos")}
        found |= {"video_grid_thw": [], "video_second_per_grid": [], "mels": []}
        for media in (p for turn in messages for p in turn.parts if isinstance(p, Media)):
            before, _, text = text.partition(mark := MARKS[media.modality])
            if media.modality == "audio" or (media.modality == "video" and use_audio_in_video):
                samples = decode_audio(media, 16_000, 60)
                mel = self._spectra(samples, sampling_rate=16_000, padding=True, truncation=False)
                found["mels"].append(torch.tensor(mel["input_features"][0].T))
                heard = count = processing._get_feat_extract_output_lengths(len(found["mels"][-1]))
            if media.modality == "image":
                patches = self._pictures(decode_image(media), return_tensors="pt")
                found["pixel_values"].append(patches["pixel_values"])
                found["image_grid_thw"].append(patches["image_grid_thw"])
                count = len(patches["pixel_values"]) // 4
            if media.modality == "video":
                count = self._add_video(media, video_fps, found)
            tokens = mark * count
            if media.modality == "video" and use_audio_in_video:
                names = SimpleNamespace(
                    video_processor=SimpleNamespace(merge_size=2),
                    audio_bos_token="<|audio_start|>",
                    audio_eos_token="<|audio_end|>",
                    video_token=MARKS["video"],
                    audio_token=MARKS["audio"],
                )
                latest = {name: found[name][-1].numpy() for name in found if "video_" in name}
                tokens = Qwen3OmniMoeProcessor.replace_video_with_audio_token(
                    names, latest, 0, {"num_audio_tokens": [heard]}, 0, position_id_per_seconds=13
                )
            done += before + tokens
        inputs = dict.fromkeys(
            ("use_audio_in_video", "talker_use_audio_in_video"), use_audio_in_video
        )
        if mels := found.pop("mels"):
            pad = torch.nn.utils.rnn.pad_sequence
            inputs["input_features"] = pad(mels, batch_first=True).mT
            inputs["feature_attention_mask"] = pad([torch.ones(len(m)).long() for m in mels], True)
        inputs |= {name: torch.cat(parts) for name, parts in found.items() if parts}
        return self.tokenizer.encode(done + text), inputs

    def _add_video(self, media, fps, found):
        """Its video processor needs torchvision, so the frames go through as pictures."""
        video = decode_video(media, fps=fps, max_frames=64)
        stills = self._frames(video.frames, return_tensors="pt")
        pairs, (_, rows, columns) = len(video.frames) // 2, stills["image_grid_thw"][0].tolist()
        patches = stills["pixel_values"].view(pairs, 2, rows * columns, 3, 2, -1)[..., 0, :]
        found["pixel_values_videos"].append(patches.permute(0, 2, 3, 1, 4).flatten(2).flatten(0, 1))
        found["video_grid_thw"].append(torch.tensor([[pairs, rows, columns]]))
        found["video_second_per_grid"].append(torch.tensor([video.seconds / pairs]))
        return pairs * rows * columns // 4
