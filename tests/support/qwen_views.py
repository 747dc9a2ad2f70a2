"""Tiny checkpoints of Qwen3-VL and Qwen3.5, requests for them, and transformers' answers."""

import asyncio
import functools
import io

import numpy as np
import torch

from mstar.graph import Checkpoint, Media, Tokenizer
from mstar.media import decode_video
from mstar.registry import find_family
from tests.support.bfloat16 import assert_as_close, in_bfloat16
from tests.support.engines import reply_to, wait_until_idle
from tests.support.samples import circle, encoded

LIMITS = {"max_batch_tokens": 90, "max_concurrent_requests": 8}
OPTIONS = {"max_output_tokens": 12, "ignore_eos": True, "logprobs": 5}

# Two seconds of frames, as an array, which needs no PyAV.
np.save(
    _FILE := io.BytesIO(), np.random.default_rng(0).integers(256, size=(50, 64, 96, 3), dtype="u1")
)
CLIP = Media("video", _FILE.getvalue())
# Each is a request's parts. Text is a token per byte.
CASES = [
    ["Hi"],
    ["A prompt that takes more than one chunk. " * 5],
    [circle("red", (200, 130)), "What is this?"],
    ["Compare", circle("blue", (40, 50)), "with", circle("green", (700, 500))],
    [CLIP, "What happens?", circle("black", (64, 96))],
]


def tiny_model(folder, family, text_only=False, **text):
    """Writes the family's other files to `folder`. `text` has changes to its `text_config`."""
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    find_family(family).write_configs(Checkpoint(folder), tiny=True)
    config = AutoConfig.from_pretrained(folder)
    config.text_config.update(text)
    # So that the slowest frequencies, on each axis, show within a short prompt.
    config.text_config.rope_parameters["rope_theta"] = 100
    kind = AutoModelForCausalLM if text_only else AutoModelForImageTextToText
    model = kind.from_config(config.text_config if text_only else config)
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.requires_grad_(False).eval().named_parameters():
        if parameter.ndim > 1:
            inputs = parameter.shape[2] if ".experts." in name else parameter[0].numel()
            parameter.normal_(0, inputs**-0.5, generator=generator)
        elif name.endswith("A_log"):
            # Some heads remember a whole prompt, so that a wrong state shows.
            parameter.copy_(torch.linspace(-6, 1, len(parameter)))
        else:
            # Qwen3.5 stores most of its norms' weights less one.
            is_whole = "_vl" in family or "visual" in name or "attn.norm" in name
            parameter.normal_(float(is_whole and name.endswith("weight")), 0.2, generator=generator)
    # transformers cannot read a reply in which the model happened to write a placeholder.
    model.lm_head.weight[[config.image_token_id, config.video_token_id]] = 0
    return model


async def check_alone_and_batched(engine, oracle, exact=True, cases=CASES):
    """Gives the first worker's statistics."""
    alone = [await ask(engine, parts, prefix_cache=False) for parts in cases]
    together = await asyncio.gather(*(ask(engine, parts, prefix_cache=False) for parts in cases))
    for parts, reply in zip(cases * 2, alone + together, strict=True):
        oracle.check(reply, *oracle.inputs(parts), exact)
    workers = (await wait_until_idle(engine)).workers
    assert max(worker.largest_batch.get("LLM", 0) for worker in workers.values()) > 1
    return workers[0]


def ask(engine, parts, **options):
    given = [p if isinstance(p, str | Media) else Media("image", encoded(p)) for p in parts]
    return reply_to(engine, *given, **OPTIONS | options)


class Oracle:
    def __init__(self, folder, model):
        from transformers import Qwen2VLImageProcessorPil

        self.model, self.tokenizer = model, Tokenizer(Checkpoint(folder))
        self.rough = in_bfloat16(model)
        self.processor = Qwen2VLImageProcessorPil.from_pretrained(folder, patch_size=16)

    def inputs(self, parts):
        text, images, extra = "user: ", [], {}
        for part in parts:
            if isinstance(part, str):
                text += part
            elif part is CLIP:
                # Its video processor needs torchvision, so each frame is cut like a picture.
                clip = decode_video(CLIP, fps=2, max_frames=32)
                patches = self.processor(clip.frames, return_tensors="pt")["pixel_values"]
                pairs = patches.view(2, 2, 24, 3, 2, 256)[:, :, :, :, 0].permute(0, 2, 3, 1, 4)
                extra["pixel_values_videos"] = pairs.reshape(48, -1)
                extra["video_grid_thw"] = torch.tensor([[2, 4, 6]])
                for second in np.reshape(clip.times, (2, 2)).mean(1):
                    text += f"<{second:.1f} seconds>"
                    text += f"<|vision_start|>{'<|video_pad|>' * 6}<|vision_end|>"
            else:
                images.append(part)
                tokens = int(self.processor([part])["image_grid_thw"].prod()) // 4
                text += f"<|vision_start|>{'<|image_pad|>' * tokens}<|vision_end|>"
        extra |= self.processor(images, return_tensors="pt") if images else {}
        return self.tokenizer.encode(text + "<|im_end|>assistant:"), extra

    def logprobs(self, model, ids, extra):
        config, tokens = model.config, torch.tensor([ids])
        if extra:
            kinds = (tokens == config.image_token_id) + 2 * (tokens == config.video_token_id)
            extra = extra | {"mm_token_type_ids": kinds}
        return model(tokens, **extra).logits[0].float().log_softmax(1)

    def check(self, reply, ids, extra=None, exact=True):
        """Each step's five best log-probabilities, given the reply's own tokens before it."""
        assert reply.usage.prompt_tokens == len(ids)
        text = ids + reply.token_ids, extra or {}
        expected = self.logprobs(self.model, *text)[len(ids) - 1 : -1]
        top = torch.tensor([entry.top for entry in reply.logprobs])
        errors = (top[:, :, 1] - expected.gather(1, top[:, :, 0].long())).abs()
        if exact:
            assert errors.max() < 1e-4
            assert reply.token_ids == expected.argmax(1).tolist()
            return
        assert errors.mean() < 0.2
        rough = self.logprobs(self.rough, *text)[len(ids) - 1 : -1]
        own = (rough - expected).gather(1, top[:, :, 0].long()).abs()
        # This small a network magnifies rounding at a few positions, by a factor that is chance.
        assert_as_close(errors, own, self.usual_errors, factor=3)

    @functools.cached_property
    def usual_errors(self):
        """Of transformers in bfloat16, for its five best tokens at each position of the cases."""
        errors = []
        for parts in CASES:
            exact, rough = (self.logprobs(m, *self.inputs(parts)) for m in (self.model, self.rough))
            errors.append((rough - exact).gather(1, rough.topk(5).indices).abs())
        return torch.cat(errors)
