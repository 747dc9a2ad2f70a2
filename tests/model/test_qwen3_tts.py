import asyncio
import io
import wave
from dataclasses import dataclass

import numpy as np
import openai
import pytest
import torch
from safetensors.torch import load_file, save_file

from mstar.config.schema import load_config, parse_config
from mstar.deployment import Deployment
from mstar.errors import BadRequest, ConfigError, RequestError, StartupError
from mstar.graph import Checkpoint
from mstar.model.qwen3_tts.model import Qwen3TTS, Qwen3TTSOptions
from mstar.worker.estimate import estimate_rank
from tests.conftest import ROOT
from tests.support.engines import chunks_of, engine_for, request_for, streaming, wait_until_idle
from tests.support.http import client_of
from tests.support.qwen3_tts import END, Reference, edit_json

OPEN = "tests.toys.open_qwen3_tts:Open"
FRAME, MOST_FRAMES = 1920, 40
# Two steps of 16-bit audio.
TOLERANCE = 2 / 32767
GREEDY = {"temperature": 0, "subtalker_temperature": 0}
SMALL = {"max_concurrent_requests": 8, "max_batch_tokens": 320}
SMALL |= {"model_kwargs": {"passage_characters": 40}}

VIVIAN, RYAN, ERIC = 3065, 3061, 2875
AUTO = [2155, 2156, 2157]


def spoken_in(language):
    return [2154, 2156, language, 2157]


# The text, the options, and the codec tokens that those stand for.
CASES = [
    ("Hello there.", {}, [*AUTO, VIVIAN]),
    ("Good morning. It is late.", {"voice": "Ryan", "language": "en"}, [*spoken_in(2050), RYAN]),
    ("你好", {"voice": "eric"}, [*spoken_in(2062), ERIC]),
    ("Guten Tag", {"voice": "eric", "language": "German"}, [*spoken_in(2053), ERIC]),
    ("Stop that!", {"instructions": "Shout."}, [*AUTO, VIVIAN]),
    ("Bit by bit", {"non_streaming_mode": False, "voice": "fable"}, [*AUTO, RYAN]),
    ("A", {"non_streaming_mode": False, "instructions": "Softly."}, [*AUTO, VIVIAN]),
]


@dataclass
class Said:
    frames: list
    audio: np.ndarray
    chunk_frames: list
    finish_reason: str
    usage: object


async def say(engine, text, **options):
    options = {"max_output_tokens": MOST_FRAMES} | options
    options = {name: value for name, value in options.items() if value is not None}
    chunks = await chunks_of(engine, text, outputs=["audio", "tensor"], **options)
    frames, audio = (
        [np.frombuffer(c.data, kind) for c in chunks if c.modality == modality and c.data]
        for modality, kind in (("tensor", "<f4"), ("audio", "<i2"))
    )
    return Said(
        [frame.astype(int).tolist() for frame in frames],
        np.concatenate(audio) / 32767,
        [len(chunk) / FRAME for chunk in audio],
        chunks[-1].finish_reason,
        chunks[-1].usage,
    )


def greedily(reference, text, options, tags):
    def choose(frame, codebook, scores):
        return END if frame == MOST_FRAMES else int(scores.argmax())

    instructions, text_first = options.get("instructions"), options.get("non_streaming_mode", True)
    return reference.talk(text, tags, choose, instructions, text_first)


def ranks_of(reference, frames, text, tags):
    """[frames, codebooks]: how many codes the reference rates above each that was drawn."""
    ranks = []

    def follow(frame, codebook, scores):
        if frame == len(frames):
            return END
        ranks.append(int((scores > scores[frames[frame][codebook]]).sum()))
        return frames[frame][codebook]

    reference.talk(text, tags, follow)
    return np.reshape(ranks, (len(frames), -1))


def assert_same(said, frames, audio):
    assert said.frames == frames
    np.testing.assert_allclose(said.audio, audio, atol=TOLERANCE, rtol=0)


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return Reference(tmp_path_factory.mktemp("qwen3_tts"))


@pytest.fixture(scope="module")
def expected(reference):
    frames = [greedily(reference, *case) for case in CASES]
    results = [(codes, reference.decode(codes)) for codes in frames]
    lengths, audio = set(map(len, frames)), np.concatenate([audio for _, audio in results])
    # Some end by themselves, some outlast the codec's window, and the sound is not a flat line.
    assert (len(lengths) > 3, min(lengths) < MOST_FRAMES, max(lengths) > 20) == (True,) * 3
    assert (audio.std() > 0.02, np.mean(abs(audio) == 1) < 0.01) == (True, True)
    return results


@pytest.fixture(scope="module")
async def engine(reference):
    async with engine_for(OPEN, reference.folder, **SMALL) as engine:
        yield engine
        await wait_until_idle(engine)


async def say_all_at_once(engine, expected):
    """Beside a request that samples. Returns what that one said."""
    *replies, sampled = await asyncio.gather(
        *(say(engine, text, **options, **GREEDY) for text, options, _ in CASES),
        say(engine, "By chance.", seed=5),
    )
    for said, (frames, audio) in zip(replies, expected, strict=True):
        assert_same(said, frames, audio)
    return sampled


async def test_each_request_alone_matches_the_reference(engine, expected):
    for (text, options, _), (frames, audio) in zip(CASES, expected, strict=True):
        said = await say(engine, text, **options, **GREEDY)
        assert_same(said, frames, audio)
        assert said.finish_reason == ("length" if len(frames) == MOST_FRAMES else "stop")
        assert said.usage.completion_tokens == len(frames)


async def test_a_mixed_batch_changes_nothing(engine, expected):
    alone = await say(engine, "By chance.", seed=5)
    assert_same(await say_all_at_once(engine, expected), alone.frames, alone.audio)
    largest = (await wait_until_idle(engine)).workers[0].largest_batch
    assert (largest["Talker"] > 3, largest["Codec"] > 1) == (True, True)


@pytest.mark.parametrize(
    ("model", "layout", "settings"),
    [
        (OPEN, ["Talker", "Codec"], {"first_chunk_frames": 3, "chunk_frames": 10}),
        ("tests.toys.open_qwen3_tts:Captured", [], {"chunk_frames": 4}),
    ],
    ids=["split", "captured"],
)
async def test_other_ways_to_run_say_the_same(engine, reference, expected, model, layout, settings):
    alone = await say(engine, "By chance.", seed=5)
    config = SMALL | {"model_kwargs": settings, "compile_level": 0}
    config["resources"] = {"talker_kv": {"max_num_pages": 64}}
    async with engine_for(model, reference.folder, layout, **config) as other:
        assert_same(await say_all_at_once(other, expected), alone.frames, alone.audio)
        workers = (await wait_until_idle(other)).workers
        assert workers[0].captured_steps == (0 if layout else workers[0].steps)
        async with streaming(other, "Cut off.", ignore_eos=True, max_output_tokens=900):
            pass
        await wait_until_idle(other)


@pytest.mark.parametrize(
    "chunks", [[1], [1, 1], [1, 2], [1, 2, 3], [1, 2, 4, 8, 1], [1, 2, 4, 8, 8], [1, 2, 4, 8, 8, 7]]
)
async def test_chunks_start_small_and_join_to_the_whole(engine, reference, chunks):
    said = await say(engine, "Hello.", max_output_tokens=sum(chunks), ignore_eos=True)
    assert (said.chunk_frames, said.finish_reason) == (chunks, "length")
    assert_same(said, said.frames, reference.decode(said.frames))


async def test_each_sampler_follows_its_own_options_and_the_seed(engine, reference):
    async def ranks(**options):
        said = await say(engine, "Hello.", ignore_eos=True, max_output_tokens=16, **options)
        return ranks_of(reference, said.frames, "Hello.", [*AUTO, VIVIAN])

    # Hot enough that the kept codes are equally likely, and with room for a masked end among them.
    hot = await ranks(seed=1, temperature=99, top_k=4, subtalker_temperature=99, subtalker_top_k=9)
    assert (2 <= hot[:, 0].max() <= 4, set(hot[:, 1:].flat)) == (True, set(range(9)))
    first, second = [await ranks(seed=seed, do_sample=False) for seed in (1, 2)]
    assert (first[:, 0].max() <= 1, 9 < first[:, 1:].max() < 50) == (True, True)
    assert (first != second).any()
    narrow = await ranks(seed=1, subtalker_top_p=1e-6)
    assert (narrow[:, 0].max() > 1, narrow[:, 1:].max()) == (True, 0)


async def test_no_two_draws_share_their_noise(engine):
    """With all codes equally likely, a draw depends on its noise alone."""
    flat = {"temperature": 100, "top_k": 0, "subtalker_temperature": 100, "subtalker_top_k": -1}
    said = await say(engine, "Hello.", seed=3, ignore_eos=True, max_output_tokens=20, **flat)
    assert len(np.unique(said.frames)) > 0.9 * np.size(said.frames)


async def test_the_penalty_keeps_first_codes_from_repeating(engine):
    options = GREEDY | {"ignore_eos": True, "max_output_tokens": 30}
    for penalty, repeats in ((100, False), (0.01, True)):
        said = await say(engine, "Hello.", repetition_penalty=penalty, **options)
        assert (len({frame[0] for frame in said.frames}) < 30) == repeats


async def test_long_text_is_spoken_in_passages(engine):
    passages = ["One is here. Two is there.", "Three is a little further on.", "Four is far. Five."]
    parts = [await say(engine, text, max_output_tokens=None, **GREEDY) for text in passages]
    frames = [frame for part in parts for frame in part.frames]
    audio = np.concatenate([part.audio for part in parts])
    whole = await say(engine, " ".join(passages), max_output_tokens=None, **GREEDY)
    assert_same(whole, frames, audio)
    assert whole.usage.prompt_tokens == sum(part.usage.prompt_tokens for part in parts)
    limit = len(parts[0].frames) + 1
    cut = await say(engine, " ".join(passages), max_output_tokens=limit, **GREEDY)
    assert_same(cut, frames[:limit], audio[: limit * FRAME])
    assert (whole.finish_reason, cut.finish_reason) == ("stop", "length")


async def test_markdown_is_not_read_and_nothing_to_say_is_a_short_silence(engine):
    async def sound(text):
        chunks = await chunks_of(engine, text, seed=1, max_output_tokens=14)
        return b"".join(chunk.data for chunk in chunks)

    assert await sound("# **Hi** [you](https://example.com) 🎉") == await sound("Hi you.")
    assert await sound("---") == await sound("...") == bytes(engine.model.sample_rate // 2)


async def test_a_talker_that_never_ends_is_cut(engine):
    said = await say(engine, "A", max_output_tokens=None, ignore_eos=True)
    assert (len(said.frames), said.finish_reason) == (66, "length")


async def test_aborts_leave_nothing_behind(engine, expected):
    async def abort(text):
        async with streaming(engine, text, ignore_eos=True):
            pass

    await asyncio.gather(*(abort("This goes on and on, as before. " * n) for n in (1, 2, 9) * 4))
    await wait_until_idle(engine)
    assert_same(await say(engine, CASES[0][0], **GREEDY), *expected[0])


@pytest.mark.parametrize(
    ("text", "options", "complaint"),
    [
        (" \n ", {}, "empty"),
        ("a" * 20_001, {}, "20001 characters"),
        ("Hi \ud800", {}, "Unicode"),
        ("", {"raw": [1, 2]}, "not token ids"),
        ("Hi", {"voice": "rian"}, "did you mean 'ryan'"),
        ("Hi", {"language": "nl"}, "unknown language 'nl'; the choices are: auto, chinese"),
        ("Hi", {"language": "sichuan_dialect"}, "unknown language"),
        ("Hi", {"max_output_tokens": 40_000}, "exceed the limit"),
        ("Hi", {"instructions": "a" * 2001}, "instructions"),
        ("Hi", {"do_sample": False, "temperature": 0.5}, "with do_sample off"),
        ("Hi", {"ref_audio": "x"}, "ref_audio"),
    ],
    ids=range(11),
)
async def test_bad_requests_are_refused(engine, text, options, complaint):
    with pytest.raises(BadRequest, match=complaint):
        await chunks_of(engine, text, **options)


async def test_the_speech_route_speaks_it(engine, expected):
    text, options, _ = CASES[4]
    extra = GREEDY | {"max_output_tokens": MOST_FRAMES, "stream": False}
    async with client_of(engine) as http:
        speech = openai.AsyncOpenAI(base_url=f"{http.base_url}/v1", api_key="none").audio.speech
        reply = await speech.create(
            model="tts",
            voice="alloy",
            input=text,
            response_format="wav",
            extra_body=extra,
            **options,
        )
        voices = (await http.get("/v1/audio/voices")).json()
    with wave.open(io.BytesIO(reply.content)) as file:
        assert file.getframerate() == 24_000
        audio = np.frombuffer(file.readframes(file.getnframes()), "<i2") / 32767
    np.testing.assert_allclose(audio, expected[4][1], atol=TOLERANCE)
    assert (len(voices["voices"]), voices["default"]) == (9, "vivian")


def designed(folder):
    """No voices, and a predictor as wide as the talker, which then has no projection."""

    def change(config):
        talker = config["talker_config"]
        config["tts_model_type"], talker["spk_id"], talker["spk_is_dialect"] = (
            "voice_design",
            {},
            {},
        )
        talker["code_predictor_config"]["hidden_size"] = talker["hidden_size"]

    edit_json(folder / "config.json", change)


async def test_a_designed_voice_from_a_small_pool(tmp_path):
    reference, options = Reference(tmp_path, designed), {"instructions": "An old man."}
    frames = greedily(reference, "Hello.", options, AUTO)
    resources = {"talker_kv": {"max_num_pages": 8}, "codec_state": {"max_num_slots": 1}}
    async with engine_for(OPEN, tmp_path, resources=resources, **SMALL) as engine:
        replies = await asyncio.gather(*(say(engine, "Hello.", **options, **GREEDY) for _ in "abc"))
        with pytest.raises(BadRequest, match="unknown voice 'ryan'"):
            await say(engine, "Hello.", voice="ryan")
        await wait_until_idle(engine)
    for said in replies:
        assert_same(said, frames, reference.decode(frames))


async def test_a_repeated_prompt_hits_the_prefix_cache(engine):
    async def hits():
        return (await wait_until_idle(engine)).workers[0].counters.get("prefix_hit_tokens", 0)

    text, before = "One two three four five six seven", await hits()
    first = await say(engine, text, seed=3)
    assert await hits() == before
    assert_same(await say(engine, text, seed=3), first.frames, first.audio)
    assert await hits() - before == (first.usage.prompt_tokens - 1) // 16 * 16 > 0
    before = await hits()
    await say(engine, text, voice="ryan", seed=3)
    assert await hits() == before


@pytest.mark.slow
async def test_32_requests_finish_in_a_pool_for_4(engine, reference):
    async def crowd(engine):
        asked = (
            say(engine, f"No. {n}", seed=n, ignore_eos=True, max_output_tokens=30)
            for n in range(32)
        )
        return await asyncio.gather(*asked)

    expected = await crowd(engine)
    pages = -(-(max(said.usage.prompt_tokens for said in expected) + 30) // 16)
    config = SMALL | {"max_concurrent_requests": 32}
    resources = {"talker_kv": {"max_num_pages": 4 * pages}}
    async with engine_for(OPEN, reference.folder, resources=resources, **config) as small:
        for said, roomy in zip(await crowd(small), expected, strict=True):
            assert_same(said, roomy.frames, roomy.audio)
        assert (await wait_until_idle(small)).workers[0].counters["recomputes"] > 4


async def test_a_talker_that_overflows_fails_rather_than_speaks(tmp_path):
    Reference(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    overflowing = {"talker.model.norm.weight": tensors["talker.model.norm.weight"] * 0 + 3e38}
    save_file(tensors | overflowing, tmp_path / "other")
    (tmp_path / "other").replace(tmp_path / "model.safetensors")
    async with engine_for(OPEN, tmp_path, **SMALL) as engine:
        with pytest.raises(RequestError, match="logits are NaN or infinite"):
            await say(engine, "Hello.")


async def test_tiny_weights_make_sound():
    async with engine_for("qwen3_tts", "tiny") as engine:
        chunks = await chunks_of(engine, "Hello.", seed=0, ignore_eos=True)
    audio = np.frombuffer(b"".join(chunk.data for chunk in chunks), "<i2")
    assert (len(audio), audio.std() > 100) == (25 * FRAME, True)


@pytest.fixture(scope="module")
def published_sizes(tmp_path_factory):
    Qwen3TTS.write_configs(
        checkpoint := Checkpoint(tmp_path_factory.mktemp("sizes"), True), tiny=False
    )
    return checkpoint


def test_the_split_config_at_published_sizes(published_sizes):
    deployment = Deployment(load_config(ROOT / "configs/qwen3_tts_split.yaml"), published_sizes)
    talker, codec = (estimate_rank(deployment, rank, True, torch.bfloat16) for rank in (0, 1))
    assert talker.weights["Talker"] == pytest.approx(2 * 906e6, rel=0.01)
    assert (list(codec.weights), list(codec.states)) == (["Codec"], ["codec_state"])
    with pytest.raises(BadRequest, match=r"0\.6B checkpoint takes no instructions"):
        deployment.model.prepare(request_for("Hi"), Qwen3TTSOptions(instructions="Shout."))


def test_what_cannot_be_served_stops_the_start(tmp_path):
    Qwen3TTS.write_configs(checkpoint := Checkpoint(tmp_path), tiny=True)
    settings = {"model": "qwen3_tts", "model_kwargs": {"first_chunk_frames": 9}}
    with pytest.raises(ConfigError, match="first_chunk_frames cannot be more"):
        Deployment(parse_config(settings), checkpoint)
    edit_json(tmp_path / "config.json", lambda config: config.update(tts_model_type="base"))
    with pytest.raises(StartupError, match="voice cloning is not supported"):
        Deployment(parse_config({"model": "qwen3_tts"}), checkpoint)


@pytest.mark.parametrize(
    ("device", "layout"),
    [
        ("cpu", []),
        pytest.param("cuda", [], marks=pytest.mark.gpu),
        pytest.param("cuda", ["Talker", "Codec"], marks=pytest.mark.gpu),
    ],
)
async def test_in_bfloat16_it_stays_near_the_reference(reference, device, layout, capfd):
    """Rounding may tip a close choice, so the reference follows the engine's own frames."""
    config = SMALL | {"device": device, "dtype": "bfloat16"}
    options = GREEDY | {"max_output_tokens": 12}
    texts = ["Hello" + "!" * n for n in range(5)]
    async with engine_for(OPEN, reference.folder, layout, **config) as engine:
        replies = await asyncio.gather(*(say(engine, text, **options) for text in texts))
        workers = (await wait_until_idle(engine)).workers.values()
    assert "runs eagerly" not in capfd.readouterr().err
    assert all(worker.captured_steps == worker.steps * (device == "cuda") for worker in workers)
    for text, said in zip(texts, replies, strict=True):
        assert ranks_of(reference, said.frames, text, [*AUTO, VIVIAN]).mean() < 0.5
        exact = reference.decode(said.frames)
        assert np.linalg.norm(said.audio - exact) < 0.1 * np.linalg.norm(exact)
