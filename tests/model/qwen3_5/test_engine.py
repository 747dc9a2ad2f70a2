"""Qwen3.5 against transformers, through real workers."""

import asyncio
import functools
import io

import numpy as np
import pytest
import torch
import yaml

from mstar.errors import BadRequest
from mstar.graph import Checkpoint, Media, Tokenizer
from mstar.media import decode_video
from tests.conftest import ROOT
from tests.support.bfloat16 import assert_as_close, in_bfloat16
from tests.support.engines import engine_for, reply_to, streaming, wait_until_idle
from tests.support.http import client_of
from tests.support.samples import circle, encoded

MODEL = "qwen3_5"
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
        kinds = (tokens == config.image_token_id) + 2 * (tokens == config.video_token_id)
        return model(tokens, mm_token_type_ids=kinds, **extra).logits[0].float().log_softmax(1)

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


@pytest.fixture(scope="module")
def oracle(tiny):
    return Oracle(*tiny)


@pytest.fixture(
    scope="module",
    params=["cpu-float32", "cpu-bfloat16", pytest.param("cuda-bfloat16", marks=pytest.mark.gpu)],
)
def precision(request):
    return dict(zip(("device", "dtype"), request.param.split("-"), strict=True))


@pytest.fixture(scope="module")
def exact(precision):
    return precision["dtype"] == "float32"


@pytest.fixture(scope="module")
async def engine(tiny, precision):
    resources = {"kv_cache": {"max_num_pages": 40, "page_size": 16}}
    async with engine_for(MODEL, tiny[0], resources=resources, **precision, **LIMITS) as engine:
        yield engine
        await wait_until_idle(engine)


async def counters(engine):
    return (await wait_until_idle(engine)).workers[0].counters


async def test_it_matches_transformers_alone_and_batched(engine, oracle, precision, exact):
    alone = [await ask(engine, parts, prefix_cache=False) for parts in CASES]
    together = await asyncio.gather(*(ask(engine, parts, prefix_cache=False) for parts in CASES))
    for parts, reply in zip(CASES * 2, alone + together, strict=True):
        oracle.check(reply, *oracle.inputs(parts), exact)
    worker = (await wait_until_idle(engine)).workers[0]
    assert worker.largest_batch["LLM"] > 1
    assert bool(worker.captured_steps) == (precision["device"] == "cuda")


async def test_a_hit_is_cut_back_to_a_snapshot(engine, oracle, exact):
    # 6 tokens of template, 28 of picture and its marks, and 80 of text are common to all.
    shared = [circle("yellow", (200, 130)), "w" * 82]
    found = []
    for ending in ("x" * 90, "y" * 90, "z" * 20, "x" * 90 + "and more"):
        before = await counters(engine)
        oracle.check(await ask(engine, [*shared, ending]), *oracle.inputs([*shared, ending]), exact)
        after = await counters(engine)
        names = ("prefix_hit_tokens", "prefix_resumed_tokens")
        found.append(tuple(after[name] - before.get(name, 0) for name in names))
    # The second prompt leaves a snapshot where it parts from the first, and the third uses it.
    assert found == [(0, 0), (112, 0), (112, 112), (192, 192)]


async def test_another_picture_of_the_same_size_is_no_hit(engine, oracle, exact):
    for colour in ("purple", "orange"):
        parts = [circle(colour, (200, 130)), "v" * 100]
        oracle.check(await ask(engine, parts), *oracle.inputs(parts), exact)


async def test_a_preempted_request_is_recomputed_with_its_state(engine, oracle, exact):
    before = (await counters(engine)).get("recomputes", 0)
    cases = [[circle(colour, (200, 130)), "u" * 70] for colour in ("red", "blue", "green", "grey")]
    replies = await asyncio.gather(*(ask(engine, parts, max_output_tokens=70) for parts in cases))
    for parts, reply in zip(cases, replies, strict=True):
        oracle.check(reply, *oracle.inputs(parts), exact)
    assert (await counters(engine))["recomputes"] > before


async def test_a_slot_starts_clean_after_an_abort(engine, oracle, exact):
    async with streaming(engine, "Go on.", ignore_eos=True):
        pass
    await wait_until_idle(engine)
    oracle.check(await ask(engine, [], raw=[7]), [7], exact=exact)


@pytest.mark.parametrize("layout", ["qwen3_5_split", "qwen3_5_pd_disaggregated"])
async def test_each_shipped_layout_matches(tiny, oracle, layout):
    groups = yaml.safe_load((ROOT / "configs" / f"{layout}.yaml").read_text())["node_groups"]
    # Fewer slots than requests, so that some wait for one.
    settings = {"resources": {"recurrent_state": {"max_num_slots": 3}}, "node_groups": groups}
    async with engine_for(MODEL, tiny[0], rank_devices={1: 0}, **settings, **LIMITS) as engine:
        replies = [await ask(engine, CASES[-1])]
        replies += await asyncio.gather(*(ask(engine, parts) for parts in CASES))
        await wait_until_idle(engine)
    for parts, reply in zip(CASES[-1:] + CASES, replies, strict=True):
        oracle.check(reply, *oracle.inputs(parts))


async def test_both_end_tokens_stop_a_reply(engine):
    assert engine.model.end_tokens == engine.model.tokenizer.encode("<|endoftext|><|im_end|>")


async def test_thinking_reaches_the_template(engine):
    async def prompt_tokens(**options):
        body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1} | options
        response = await client.post("/v1/chat/completions", json=body)
        return response.json()["usage"]["prompt_tokens"]

    async with client_of(engine) as client:
        plain = await prompt_tokens()
        assert await prompt_tokens(enable_thinking=False) == plain
        assert await prompt_tokens(enable_thinking=True) == plain + len("<think>")
        nested = {"chat_template_kwargs": {"enable_thinking": True}}
        assert await prompt_tokens(**nested) == plain + len("<think>")


@pytest.mark.parametrize(
    ("parts", "options", "reason"),
    [
        ([], {"raw": "<|image_pad|>"}, "1 marks for 0 files"),
        ([circle()], {"raw": "<|video_pad|>"}, "each picture needs one"),
        ([circle()] * 11, {}, "may have 640|limit of 640"),
        ([], {"raw": "Hi", "enable_thinking": True}, "a raw prompt skips"),
        (["Hi"], {"chat_template_kwargs": {"enable_thinkin": True}}, "enable_thinking"),
        (
            ["Hi"],
            {"enable_thinking": True, "chat_template_kwargs": {"enable_thinking": False}},
            "disagree",
        ),
        (
            ["Hi"],
            {"enable_thinking": True, "response_format": {"type": "json_object"}},
            "cannot go with response_format",
        ),
    ],
)
async def test_bad_requests_are_refused(engine, parts, options, reason):
    with pytest.raises(BadRequest, match=reason):
        await ask(engine, parts, **options)
