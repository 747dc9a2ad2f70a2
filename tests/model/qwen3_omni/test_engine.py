"""Qwen3-Omni against transformers, through the engine and its routes."""

import asyncio
import base64
import io
from dataclasses import dataclass, field, replace

import numpy as np
import openai
import pytest
import soundfile
import yaml

from mstar.graph import BadRequest
from mstar.protocol import GenerateRequest, Media, Message
from tests.conftest import ROOT
from tests.model.qwen3_omni.oracle import ask, film
from tests.support.engines import chunks_of, engine_for, streaming, wait_until_idle
from tests.support.http import client_of
from tests.support.samples import b64, circle, encoded, recording, tone
from tests.support.videos import video

pytestmark = pytest.mark.filterwarnings("ignore:Passing `repetition_penalty`")

TOKENS, FRAMES, FRAME, DROPPED = 6, 14, 1920, 555
# A step of 16-bit PCM is 3e-5.
TOLERANCE = 1e-4
GREEDY = {"temperature": 0, "talker_temperature": 0}
LIMITS = {"max_output_tokens": TOKENS, "talker_max_output_tokens": FRAMES}
BOTH = ["text", "audio"]
SILENT = dict.fromkeys(["talker_temperature", "talker_max_output_tokens", "voice"])

HUM = tone(1.7) * tone(1.7, hertz=3)
PICTURE = Media("image", encoded(circle("red", (150, 70))))
SOUND, LONG_SOUND = (Media("audio", recording(s)) for s in (HUM, np.tile(HUM, 5)[::-1]))
COLOURS = ["red", "green", "blue", "black"]
# Pairs of its frames lie 0.6 s apart, which is 7.8 positions.
CLIP = Media("video", film([circle(COLOURS[n // 3 % 4], (96, 64)) for n in range(24)], HUM))
SHORT_FRAMES = [circle(COLOURS[n // 3], (64, 96)) for n in range(12)]
SHORT_CLIP = Media("video", film(SHORT_FRAMES, HUM))
VIDEO = {"video_fps": 10 / 3}


@dataclass
class Case:
    messages: list[Message]
    options: dict = field(default_factory=dict)

    def request(self, outputs=BOTH, **options):
        options = GREEDY | LIMITS | self.options | options
        options = {name: value for name, value in options.items() if value is not None}
        return GenerateRequest(messages=self.messages, output_modalities=outputs, options=options)


def user(*parts):
    return Message("user", list(parts))


CASES = {
    "text": Case([user("Hello there")]),
    "picture": Case([user(PICTURE, "What is it?")], {"voice": "Chelsie"}),
    "sound": Case([user("Listen: ", LONG_SOUND)], {"voice": "aiden"}),
    # The Talker reads its 560 tokens in two parts.
    "video": Case([user(CLIP, "And this?")], VIDEO),
    "video with sound": Case([user(SHORT_CLIP, "Well?")], VIDEO | {"use_audio_in_video": True}),
    "turns": Case(
        [
            Message("system", ["Be brief."]),
            user(SOUND, PICTURE),
            Message("assistant", ["A circle."]),
            user(SHORT_CLIP, "and", PICTURE, LONG_SOUND, "Compare."),
        ],
        VIDEO,
    ),
}


def assert_same(heard, expected):
    assert heard.tokens == expected.tokens
    np.testing.assert_allclose(heard.samples, expected.samples, atol=TOLERANCE, rtol=0)


async def assert_all_match(engine, expected):
    replies = await asyncio.gather(*(ask(engine, case.request()) for case in CASES.values()))
    for name, heard in zip(CASES, replies, strict=True):
        assert_same(heard, expected[name])
    return (await wait_until_idle(engine)).workers.values()


def shipped(name, weights, **changes):
    config = yaml.safe_load((ROOT / "configs" / f"qwen3omni_{name}.yaml").read_text())
    ranks = {rank for group in config["node_groups"] for rank in group["ranks"]}
    config |= {"rank_devices": dict.fromkeys(ranks, 0)}
    return engine_for(weights=weights, dist_timeout_s=120, **config | changes)


@pytest.fixture(scope="module")
def expected(oracle):
    return {n: oracle.reply(c.messages, TOKENS, FRAMES, **c.options) for n, c in CASES.items()}


@pytest.fixture(scope="module")
async def engine(oracle):
    async with shipped("colocated", oracle.folder, max_batch_tokens=200) as engine:
        yield engine
        await wait_until_idle(engine)


@pytest.fixture(scope="module")
async def client(engine):
    async with client_of(engine) as http:
        url = str(http.base_url.join("/v1"))
        yield openai.AsyncOpenAI(
            base_url=url, api_key="none", max_retries=0, _strict_response_validation=True
        )


def frames_in(samples):
    return (len(samples) + DROPPED) / FRAME


def reading(text, **options):
    return GenerateRequest(messages=[user(text)], output_modalities=["audio"], options=options)


def test_the_cases_end_in_both_ways_and_outlast_their_text(expected):
    lengths = [frames_in(reply.samples) for reply in expected.values()]
    assert (min(lengths) < FRAMES, lengths.count(FRAMES) > 1) == (True, True)
    assert all(0.02 < r.samples.std() < np.abs(r.samples).max() < 1 for r in expected.values())


@pytest.mark.parametrize("name", CASES)
async def test_a_reply_matches_transformers(engine, expected, name):
    heard = await ask(engine, CASES[name].request(prefix_cache=False))
    assert_same(heard, expected[name])
    assert heard.chunks[-1].usage.prompt_tokens == expected[name].prompt_tokens


async def test_a_mixed_batch_matches_and_so_does_one_from_the_prefix_cache(engine, expected):
    [cold] = await assert_all_match(engine, expected)
    assert min(cold.largest_batch[node] for node in ("Thinker", "Talker", "Code2Wav")) > 1
    [warm] = await assert_all_match(engine, expected)
    hits = warm.counters["prefix_hit_tokens"] - cold.counters.get("prefix_hit_tokens", 0)
    # The Talker's prompts have as many full pages as the Thinker's.
    assert hits == 2 * sum((reply.prompt_tokens - 1) // 16 * 16 for reply in expected.values())


async def test_other_media_behind_the_same_tokens_miss_the_cache(engine):
    """The last two have the same frames, at other times."""
    slower = Media("video", film(SHORT_FRAMES, HUM, rate=8))
    for media, options in [
        (SOUND, {}),
        (Media("audio", recording(HUM[::-1])), {}),
        (SHORT_CLIP, {"max_video_frames": 4, "video_fps": 60}),
        (slower, {"max_video_frames": 4, "video_fps": 60}),
    ]:
        case = Case([user(media, "What now?")], options | {"logprobs": 0})
        alone = await ask(engine, case.request(["text"], prefix_cache=False, **SILENT))
        cached = await ask(engine, case.request(["text"], **SILENT))
        first, second = (heard.chunks[0].logprobs[0].chosen for heard in (alone, cached))
        assert first == pytest.approx(second, abs=1e-5)


async def test_one_output_is_that_part_of_both(engine, expected):
    case, both = CASES["picture"], expected["picture"]
    written = await ask(engine, case.request(["text"], **SILENT))
    assert (written.tokens, len(written.samples)) == (both.tokens, 0)
    spoken = await ask(engine, case.request(["audio"]))
    assert_same(spoken, replace(both, tokens=[]))
    answered = await ask(engine, CASES["text"].request(["audio"], read_aloud=False))
    assert_same(answered, replace(expected["text"], tokens=[]))


@pytest.mark.parametrize("count", [0, 2])
async def test_a_reply_that_stops_early_is_spoken_up_to_there(engine, oracle, expected, count):
    case, tokens = CASES["text"], expected["text"].tokens
    heard = await ask(engine, case.request(stop_token_ids=[tokens[count]]))
    if count:
        assert_same(heard, oracle.reply(case.messages, TOKENS, FRAMES, words=tokens[:count]))
    else:
        assert (heard.tokens, len(heard.samples), heard.chunks[-1].finish_reason) == ([], 0, "stop")


async def test_speech_starts_before_the_text_ends_and_an_abort_frees_all(engine):
    endless = {"ignore_eos": True, "max_output_tokens": 3000, "talker_max_output_tokens": 3000}
    tokens = 0
    async with streaming(engine, SOUND, outputs=BOTH, **endless) as chunks:
        while (chunk := await anext(chunks)).modality == "text":
            tokens += len(chunk.token_ids)
    assert (len(chunk.data) // 2, tokens < 100) == (2 * FRAME - DROPPED, True)
    await wait_until_idle(engine)


async def test_every_draw_follows_the_seed(engine):
    async def sampled(**options):
        drawn = {"temperature": None, "talker_temperature": None, "ignore_eos": True, "seed": 1}
        return await ask(engine, CASES["text"].request(**drawn | options))

    first = await sampled()
    same, reseeded, *varied = await asyncio.gather(
        sampled(thinker_temperature=0.7, code_predictor_top_p=0.8),
        sampled(seed=2),
        *(sampled(**{f"{part}_top_k": 1}) for part in ("talker", "code_predictor")),
        sampled(talker_repetition_penalty=0.1),
    )
    assert_same(same, first)
    assert (reseeded.tokens != first.tokens, frames_in(first.samples)) == (True, FRAMES)
    for heard in varied:
        assert heard.tokens == first.tokens
        assert not np.allclose(heard.samples, first.samples, atol=0.01)


async def test_the_speech_route_reads_its_text_aloud(client, oracle):
    text, options = "Hi there.", {"temperature": 0, "max_output_tokens": FRAMES}
    reply = await client.audio.speech.create(
        model="test", input=text, voice="nova", response_format="pcm", extra_body=options
    )
    words, turn = oracle.tokenizer.encode(text), user(f"Read this aloud: {text}")
    said = oracle.reply([turn], len(words), FRAMES, "chelsie", words).samples
    np.testing.assert_allclose(np.frombuffer(reply.content, "<i2") / 32767, said, atol=TOLERANCE)


async def test_markdown_is_not_read_and_nothing_to_say_is_a_short_silence(engine):
    options = {"talker_temperature": 0, "max_output_tokens": 3}
    marked, plain, rule = [
        await ask(engine, reading(text, **options)) for text in ("# **Hi** 🎉", "Hi.", "---")
    ]
    np.testing.assert_array_equal(marked.samples, plain.samples)
    assert rule.samples.tolist() == [0] * 6000


async def test_a_long_text_is_read_in_passages_under_one_limit(engine):
    # Codes that cannot come twice soon leave the end as the likeliest.
    options = {"talker_temperature": 0, "talker_repetition_penalty": 100}
    alone = [await ask(engine, reading(text, **options)) for text in ("A heading", "Then text.")]
    assert alone[0].chunks[-1].finish_reason == "stop"
    limit = int(frames_in(alone[0].samples)) + 2
    both = reading("A heading\n\nThen text.", max_output_tokens=limit, **options)
    joined = await ask(engine, both)
    assert joined.chunks[-1].finish_reason == "length"
    wanted = np.concatenate([alone[0].samples, alone[1].samples[: 2 * FRAME - DROPPED]])
    np.testing.assert_allclose(joined.samples, wanted, atol=TOLERANCE)


async def test_chat_speaks_whole_and_streamed(client, oracle, expected):
    url, wanted = f"data:image/png;base64,{b64(PICTURE.data)}", expected["picture"]
    parts = [
        {"type": "image_url", "image_url": {"url": url}},
        {"type": "text", "text": "What is it?"},
    ]
    asked = {
        "model": "test",
        "messages": [{"role": "user", "content": parts}],
        "modalities": BOTH,
        "audio": {"voice": "chelsie", "format": "wav"},
        "extra_body": GREEDY | LIMITS,
    }
    whole = await client.chat.completions.create(**asked)
    async with client.chat.completions.stream(**asked) as stream:
        await stream.until_done()
    for reply in (whole, stream.current_completion_snapshot):
        audio = reply.choices[0].message.audio
        samples, rate = soundfile.read(io.BytesIO(base64.b64decode(audio.data)), dtype="int16")
        assert (audio.transcript, rate) == (oracle.tokenizer.decode(wanted.tokens), 24_000)
        np.testing.assert_allclose(samples / 32767, wanted.samples, atol=TOLERANCE)
    assert whole.usage.completion_tokens == TOKENS + frames_in(wanted.samples)


@pytest.mark.parametrize(
    ("parts", "outputs", "options", "cause"),
    [
        (["Hi"], BOTH, {"voice": "etan"}, "did you mean 'ethan'"),
        (["Hi"], BOTH, {"stop": "."}, "stop cannot go with audio"),
        (["Hi"], BOTH, {"temperature": 1, "thinker_temperature": 2}, "disagree"),
        (["Hi"], BOTH, {"talker_max_output_tokens": 5000}, "exceed the limit"),
        (["Hi"], BOTH, {"read_aloud": True}, "audio as the only output"),
        (["Hi"], BOTH, {"raw": "Hi"}, "a raw prompt must end with"),
        (["Hi"], ["text"], {"talker_top_k": 3}, "talker_top_k needs audio"),
        (["Hi"], ["audio"], {"min_p": 0.5}, "set read_aloud to false"),
        ([" "], ["audio"], {}, "empty"),
        (["a" * 20_001], ["audio"], {}, "may have 20000"),
        ([PICTURE], BOTH, {"raw": "<|image_pad|>" * 2}, "2 <.image_pad.> marks for 1 files"),
        ([Media("audio", recording(tone(0.01)))], BOTH, {}, "shorter than 0.025 s"),
        (["a" * 4000, LONG_SOUND], BOTH, {}, "longer than the limit"),
        ([Media("video", video(4))], BOTH, {"use_audio_in_video": True}, "sound"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_bad_requests_name_their_cause(engine, parts, outputs, options, cause):
    with pytest.raises(BadRequest, match=cause):
        await chunks_of(engine, *parts, outputs=outputs, **options)


@pytest.mark.slow
async def test_two_workers_match_with_graphs_and_a_cache_that_runs_out(oracle, expected, capfd):
    """`split` has these groups too."""
    config = {
        "model": "tests.toys.captured_omni:Captured",
        "resources": {"thinker_kv": {"max_num_pages": 42}},
        "max_concurrent_requests": 4,
        "max_batch_tokens": 128,
        "compile_level": 0,
    }
    case = CASES["video with sound"]
    long = case.request(prefix_cache=False, ignore_eos=True, max_output_tokens=60)
    async with shipped("2gpu", oracle.folder, **config) as engine:
        _, speaking = await assert_all_match(engine, expected)
        alone = await ask(engine, long)
        for heard in await asyncio.gather(ask(engine, long), ask(engine, long)):
            assert_same(heard, alone)
        thinking, _ = (await wait_until_idle(engine)).workers.values()
    assert "runs eagerly" not in capfd.readouterr().err
    assert (speaking.captured_steps > 0.5 * speaking.steps, "recomputes" in thinking.counters) == (
        True,
        True,
    )


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["pd_disaggregated", "thinker_tp2", "thinker_ep2"])
async def test_the_layouts_of_three_workers_match(oracle, expected, layout):
    async with shipped(layout, oracle.folder) as engine:
        await assert_all_match(engine, expected)
        heard = await ask(engine, CASES["turns"].request())
        workers = (await wait_until_idle(engine)).workers
    assert_same(heard, expected["turns"])
    assert all(worker.steps for worker in workers.values())
    assert workers[0].counters["prefix_hit_tokens"] > 400
