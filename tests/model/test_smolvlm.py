import asyncio

import pytest

from mstar.errors import BadRequest
from mstar.protocol import Media
from tests.support.checkpoints import SMOLVLM, greedy_after, real_reference
from tests.support.engines import DEVICES, engine_for, reply_to, wait_until_idle
from tests.support.samples import circle, encoded

# Pictures with the `detail` that we are given, the longest edge that it means, and a question.
CASES = [
    ([circle("green", (1100, 400))], "auto", 1024, "Describe it."),
    ([circle("black", (50, 50)), circle("blue", (900, 1400))], "low", 512, "How do these differ?"),
    ([circle()], "auto", 512, "What is in this picture?"),
    ([], "auto", 512, "Name three shapes."),
    ([], "auto", 512, "What colour is the sky?"),
    ([], "auto", 512, "What is the capital of France?"),
    ([], "auto", 512, "Count from one to twenty."),
    ([], "auto", 512, "Say hello."),
]


def picture(image, detail="auto"):
    return Media("image", encoded(image), detail=detail)


def transformers_gives(answers):
    from transformers import AutoModelForImageTextToText, AutoProcessor

    processor = AutoProcessor.from_pretrained(SMOLVLM, backend="pil")
    reference = real_reference(AutoModelForImageTextToText, SMOLVLM)
    for (images, _, edge, question), (_, guess) in zip(CASES, answers, strict=True):
        content = [*({"type": "image"} for _ in images), {"type": "text", "text": question}]
        text = processor.apply_chat_template(
            [{"role": "user", "content": content}], add_generation_prompt=True
        )
        inputs = processor(
            text=text, images=images or None, size={"longest_edge": edge}, return_tensors="pt"
        )
        [ids] = inputs.pop("input_ids").tolist()
        yield len(ids), greedy_after(reference, ids, guess, 12, **inputs)


@pytest.mark.slow
async def test_real_weights_match_transformers_alone_batched_whole_and_chunked():
    async def ask(case):
        images, detail, _, question = case
        parts = [*(picture(image, detail) for image in images), question]
        reply = await reply_to(engine, *parts, max_output_tokens=12, prefix_cache=False)
        return reply.usage.prompt_tokens, reply.token_ids

    async with engine_for("smolvlm", SMOLVLM, max_batch_tokens=4096) as engine:
        answers = [await ask(case) for case in CASES]
        assert await asyncio.gather(*map(ask, CASES)) == answers
        assert min((await wait_until_idle(engine)).workers[0].largest_batch.values()) > 1
    async with engine_for("smolvlm", SMOLVLM, max_batch_tokens=50) as engine:
        # A tile takes seconds, so the cases with several are chunked in the batch only.
        assert [await ask(case) for case in CASES[2:]] == answers[2:]
        assert await asyncio.gather(*map(ask, CASES)) == answers
        assert min((await wait_until_idle(engine)).workers[0].largest_batch.values()) > 1
    assert answers == list(transformers_gives(answers))


@pytest.fixture(scope="module", params=DEVICES)
async def tiny(request):
    async with engine_for(
        "smolvlm", "tiny", ["LLM", "vit_encoder"], device=request.param
    ) as engine:
        yield engine
        await wait_until_idle(engine)


@pytest.mark.parametrize(
    ("side", "detail", "tiles"),
    [
        (20, "auto", 1),
        (127, "auto", 1),
        (128, "auto", 5),
        (999, "auto", 17),
        (20, "high", 17),
        (999, "low", 1),
    ],
)
async def test_detail_decides_the_tiles(tiny, side, detail, tiles):
    """The tiny model's tiles are 64 pixels wide."""
    before = (await tiny.stats()).workers[1].steps
    reply = await reply_to(tiny, picture(circle(size=(side, side)), detail), max_output_tokens=1)
    # Each tile is a border and four tokens; each of a grid also has its place spelt in 13 bytes.
    newlines = {1: 0, 5: 3, 17: 5}[tiles]
    assert reply.usage.prompt_tokens == len("user: \nassistant:") + 7 + (tiles - 1) * 18 + newlines
    assert (await tiny.stats()).workers[1].steps > before


async def test_the_picture_changes_the_answer(tiny):
    asked = [
        reply_to(tiny, picture(circle(c)), logprobs=0, max_output_tokens=1) for c in ("red", "blue")
    ]
    red, blue = await asyncio.gather(*asked)
    assert red.logprobs != blue.logprobs


@pytest.mark.parametrize("size", [(1, 1), (3000, 1), (1, 3000)])
async def test_odd_shapes_are_served(tiny, size):
    assert (await reply_to(tiny, picture(circle(size=size)), max_output_tokens=1)).usage


async def test_a_mark_without_a_picture_is_refused(tiny):
    with pytest.raises(BadRequest, match="2 <image> marks for 1 files"):
        await reply_to(tiny, picture(circle()), raw="<image> and <image>?")
