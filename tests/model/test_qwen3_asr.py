import asyncio
import io
import json

import numpy as np
import pytest
import soundfile
import torch

from mstar.errors import BadRequest, StartupError
from mstar.graph import Checkpoint
from mstar.graph.handles import Collected
from mstar.graph.transcription import drop_repeats
from mstar.layers import Weights
from mstar.media.recording import Clip, Recording
from mstar.model.qwen3_asr.config import read_config
from mstar.model.qwen3_asr.model import Qwen3ASR
from mstar.model.qwen3_asr.network import load_decoder
from mstar.protocol import Media
from tests.support.engines import DEVICES, engine_for, reply_to, streaming, wait_until_idle
from tests.support.http import client_of
from tests.support.qwen3_asr import END, TAG, Oracle
from tests.support.samples import recording, tone

RATE = 16_000


def sound(seconds, hertz):
    noise = np.random.default_rng(hertz).normal(0, 0.02, round(seconds * RATE))
    return (tone(seconds, hertz=hertz) + noise).astype(np.float32)


def quiet(seconds):
    return np.zeros(round(seconds * RATE), np.float32)


def upload(samples):
    return Media("audio", recording(samples, subtype="FLOAT"))


FRENCH, NOBODY, STUTTER = sound(1, 300), sound(1.3, 5000), sound(0.6, 1500)
# Sound from 0.2 to 2.2 s, 3.2 to 5.4 s, and after a long silence from 12.4 to 14 s.
TALK = np.concatenate(
    [quiet(0.2), sound(2, 500), quiet(1), sound(2.2, 900), quiet(7), sound(1.6, 2500)]
)
STUCK = np.concatenate([sound(4.6, 700), quiet(0.8), sound(4.6, 3500)])


@pytest.fixture(scope="module")
async def oracle(tmp_path_factory):
    """Random weights never name a language or stop, so the decoder learns a few replies."""
    windows = Recording(upload(TALK), RATE, 3, 60).windows()
    talk = [clip.samples async for clip in windows if not clip.is_silent]
    halves = [half.samples for half in Clip(STUCK, RATE).halves()]
    replies = [
        f"French{TAG}Oui.{END}",
        f"None{TAG}{END}",
        f"English{TAG}So{' ha' * 27}",
        f"English{TAG}{' ha' * 18}",
        f"English{TAG}One.{END}",
        f"English{TAG}Two.{END}",
        f"English{TAG}Hi.{END}",
        f"English{TAG}Go on.{END}",
        f"Chinese{TAG}好{END}",
    ]
    clips = [FRENCH, NOBODY, STUTTER, STUCK, *halves, *talk]
    oracle = Oracle(tmp_path_factory.mktemp("qwen3_asr"))
    oracle.teach([(clip, f"language {reply}") for clip, reply in zip(clips, replies, strict=True)])
    oracle.save()
    return oracle


@pytest.fixture(scope="module")
async def engine(oracle):
    async with engine_for("qwen3_asr", oracle.makers, max_batch_tokens=100) as engine:
        yield engine
        await wait_until_idle(engine)


@pytest.fixture(scope="module")
def cases(oracle):
    """Lengths around the shortest clip, a slice of 1 s and an attention block of 8 s."""
    cases = []
    for seconds, context, code, name in [
        (0.2, "", "en", "English"),
        (1, "", "zh-CN", "Chinese"),
        (2.347, "Edward Ferrars, of Norland", "de", "German"),
        (8, "", "Cantonese", "Cantonese"),
        (8.011, "", "tl", "Filipino"),
        (17.53, "東京", "ja", "Japanese"),
    ]:
        samples = sound(seconds, round(seconds * 400))
        expected = oracle.generate(samples, 6, context, f"language {name}{TAG}", eos_token_id=None)
        cases.append((samples, context, code, expected))
    return cases


async def assert_matches(engine, cases):
    async def check(samples, context, code, expected):
        options = {"max_output_tokens": 6, "ignore_eos": True, "logprobs": 5}
        reply = await reply_to(engine, upload(samples), context, language=code, **options)
        assert reply.token_ids == expected[0]
        for entry, logprobs in zip(reply.logprobs, expected[1], strict=True):
            tokens, values = zip(*entry.top, strict=True)
            np.testing.assert_allclose(values, logprobs[list(tokens)], atol=1e-3)

    for case in cases:
        await check(*case)
    await asyncio.gather(*(check(*case) for case in cases * 2))
    workers = (await wait_until_idle(engine)).workers.values()
    batches = [size for worker in workers for size in worker.largest_batch.values()]
    assert sum(size > 1 for size in batches) >= 2


async def test_the_makers_layout_matches_transformers(engine, cases):
    await assert_matches(engine, cases)


@pytest.mark.parametrize("device", DEVICES)
async def test_transformers_layout_matches_on_two_workers(oracle, cases, device):
    layout, settings = ["LLM", "audio_encoder"], {"device": device, "dtype": "float32"}
    # Too few pages and sampler slots for all the clips of four recordings at once.
    settings |= {"max_concurrent_requests": 4, "resources": {"kv_cache": {"max_num_pages": 24}}}
    async with engine_for("qwen3_asr", oracle.converted, layout, **settings) as engine:
        await assert_matches(engine, cases)
        talks = [reply_to(engine, upload(TALK), window_seconds=3) for _ in range(4)]
        assert {reply.text for reply in await asyncio.gather(*talks)} == {"Hi. Go on.好"}
        await wait_until_idle(engine)


@pytest.mark.slow
async def test_tensor_parallelism_matches(oracle, cases):
    group = {"node_names": ["audio_encoder", "LLM"], "ranks": [0, 1], "tp_size": 2}
    async with engine_for("qwen3_asr", oracle.makers, node_groups=[group]) as engine:
        await assert_matches(engine, cases)


async def test_the_language_is_detected_as_transformers_detects_it(engine, oracle):
    tokens, logprobs = oracle.generate(FRENCH, 30)
    parsed = oracle.processor.decode(tokens, return_format="parsed")
    assert parsed == {"language": "French", "transcription": "Oui."}
    reply = await reply_to(engine, upload(FRENCH), logprobs=0)
    assert (reply.text, reply.finish_reason) == ("Oui.", "stop")
    assert reply.metadata == {"language": "fr", "duration": 1}
    expected = logprobs[-5:-1].max(-1).values
    np.testing.assert_allclose([entry.chosen for entry in reply.logprobs], expected, atol=1e-3)
    assert reply.usage.prompt_tokens == oracle.inputs(FRENCH, "", "language").input_ids.numel()


@pytest.mark.parametrize("samples", [NOBODY, quiet(2), quiet(0.001)], ids=["noise", "2 s", "1 ms"])
async def test_no_speech_gives_no_text(engine, samples):
    reply = await reply_to(engine, upload(samples), timestamps=["segment"])
    assert (reply.text, reply.finish_reason, reply.metadata["segments"]) == ("", "stop", [])
    assert "language" not in reply.metadata


async def test_a_long_recording_has_a_timed_segment_per_clip(engine):
    reply = await reply_to(engine, upload(TALK), window_seconds=3, timestamps=["segment"])
    assert (reply.text, reply.finish_reason) == ("Hi. Go on.好", "stop")
    assert [(s["text"], s["start"], s["end"]) for s in reply.metadata["segments"]] == [
        ("Hi.", 0.2, 2.2),
        (" Go on.", 3.2, 5.4),
        ("好", 12.4, 14),
    ]
    assert (reply.metadata["language"], reply.metadata["duration"]) == ("en", 14)
    assert not reply.logprobs


async def test_the_routes_give_subtitles_and_refuse_what_the_model_lacks(engine):
    async def post(route, **fields):
        file = {"file": ("talk.wav", upload(TALK).data)}
        return await http.post(
            f"/v1/audio/{route}", files=file, data={"window_seconds": 3} | fields
        )

    async with client_of(engine) as http:
        subtitles = await post("transcriptions", response_format="srt")
        assert "2\n00:00:03,200 --> 00:00:05,400\nGo on.\n" in subtitles.text
        verbose = (await post("transcriptions", response_format="verbose_json")).json()
        assert (verbose["language"], len(verbose["segments"])) == ("english", 3)
        words = await post(
            "transcriptions", response_format="verbose_json", timestamp_granularities="word"
        )
        assert (words.status_code, "no word timestamps" in words.text) == (400, True)
        assert (await post("translations")).status_code == 404
        for text in ("2024", "null", '["a"]', '"a"'):
            replies = [
                await post("transcriptions", max_output_tokens=1, **{name: text})
                for name in ("context", "prompt")
            ]
            assert replies[0].json()["usage"] == replies[1].json()["usage"]


async def test_limits_and_stop_strings_cover_the_whole_recording(engine):
    reply = await reply_to(engine, upload(TALK), window_seconds=3, max_output_tokens=5)
    assert (reply.text, reply.finish_reason) == ("Hi. Go", "length")
    reply = await reply_to(engine, upload(TALK), window_seconds=3, stop="on")
    assert (reply.text, reply.finish_reason) == ("Hi. Go ", "stop")


@pytest.mark.slow
async def test_times_do_not_drift_in_two_hours(engine):
    file = io.BytesIO()
    with soundfile.SoundFile(file, "w", RATE, 1, format="FLAC") as flac:
        for _ in range(120):
            flac.write(np.zeros(60 * RATE, np.int16))
        flac.write(np.concatenate([quiet(5), FRENCH, quiet(1)]))
    options = {"timestamps": ["segment"], "language": "fr", "max_output_tokens": 1}
    reply = await reply_to(engine, Media("audio", file.getvalue()), **options)
    [segment] = reply.metadata["segments"]
    assert (segment["start"], segment["end"], reply.metadata["duration"]) == (7205, 7206, 7207)


async def test_a_stuck_decoder_gets_the_halves_or_is_cut(engine, oracle):
    assert oracle.tokenizer.decode(oracle.generate(STUCK, 70)[0]).count(" ha") >= 16
    reply = await reply_to(engine, upload(STUCK))
    assert (reply.text, reply.finish_reason) == ("One. Two.", "stop")
    reply = await reply_to(engine, upload(STUTTER), timestamps=["segment"])
    assert (reply.text, reply.finish_reason) == ("So ha", "length")
    reply = await reply_to(engine, upload(STUTTER), ignore_eos=True, max_output_tokens=62)
    assert reply.text == "So" + " ha" * 20


@pytest.mark.parametrize(
    ("said", "kept"),
    [
        ("a" + "no " * 30 + "not now", "ano not now"),
        ("x" * 60 + " and " + "yz" * 40 + "y", "x and yz"),
        ("no, no, no, no, no.", "no, no, no, no, no."),
    ],
)
def test_words_after_a_loop_are_kept(said, kept):
    reply = Collected(list(said.encode()), list(said))
    drop_repeats(reply)
    assert bytes(reply.items).decode() == "".join(reply.logprobs) == kept


async def test_the_context_is_cached_and_may_come_as_an_option(engine):
    context, options = "Norland, Barton and Delaford. " * 4, {"logprobs": 0, "language": "en"}
    options |= {"max_output_tokens": 3, "ignore_eos": True}
    first = await reply_to(engine, upload(FRENCH), context, **options)
    before = (await wait_until_idle(engine)).workers[0].counters
    second = await reply_to(engine, upload(FRENCH), context=context, **options)
    after = (await wait_until_idle(engine)).workers[0].counters
    assert after["prefix_hit_tokens"] - before["prefix_hit_tokens"] >= 64
    chosen = [[entry.chosen for entry in reply.logprobs] for reply in (first, second)]
    np.testing.assert_allclose(*chosen, atol=1e-3)


async def test_a_long_context_keeps_its_end(engine):
    asked = {"logprobs": 0, "language": "en", "max_output_tokens": 3, "ignore_eos": True}
    replies = [
        await reply_to(engine, upload(FRENCH), context, **asked)
        for context in ("x" * 9000 + "a" * 1000, "y" * 5000 + "a" * 1000, "a" * 1000 + "x" * 9000)
    ]
    assert {reply.usage.prompt_tokens for reply in replies} == {1024 - 3}
    one, same, other = ([entry.chosen for entry in reply.logprobs] for reply in replies)
    assert one == pytest.approx(same, abs=1e-3)
    assert one != pytest.approx(other, abs=1e-3)


async def test_faint_speech_reaches_the_model_as_loud_as_the_rest(engine, clips, monkeypatch):
    given, encode = [], engine.model.encode
    monkeypatch.setattr(
        engine.model, "encode", lambda samples: given.append(samples) or encode(samples=samples)
    )
    speech = soundfile.read(clips[0][0], dtype="float32")[0]
    for samples in (np.concatenate([speech, speech / 10]), np.tile(speech, 2) / 1000):
        await reply_to(engine, upload(samples), max_output_tokens=1)
        first, second = given.pop().reshape(2, -1).std(1)
        assert second > max(first / 2, 0.003)


async def test_an_abort_in_a_long_recording_frees_everything(engine):
    async with streaming(engine, upload(sound(200, 440)), ignore_eos=True, window_seconds=2):
        pass
    await wait_until_idle(engine)


async def test_bad_requests_name_their_cause(engine):
    second = upload(FRENCH)
    for parts, options, message in [
        ([], {}, "one recording, not 0"),
        ([second, second], {}, "one recording, not 2"),
        ([Media("audio", b"RIFF")], {}, "corrupt"),
        ([second], {"language": "klingon"}, "'klingon' is not one of ar, cs"),
        ([second], {"timestamps": ["word"]}, "no word timestamps"),
        ([second], {"task": "translate"}, "task"),
        ([second], {"window_seconds": 500}, "window_seconds"),
        ([second], {"max_output_tokens": 1000}, "ask for at most"),
        ([second, "a"], {"context": "b"}, "not as both"),
    ]:
        with pytest.raises(BadRequest, match=message):
            await reply_to(engine, *parts, **options)


def test_random_weights_have_the_published_sizes(tmp_path):
    from transformers import AutoConfig, Qwen3ASRConfig, Qwen3ASRForConditionalGeneration

    Qwen3ASR.write_configs(Checkpoint(tmp_path), tiny=False)
    with torch.device("meta"):
        ours, stock = map(
            Qwen3ASRForConditionalGeneration,
            (
                AutoConfig.from_pretrained(tmp_path),
                Qwen3ASRConfig(audio_config={"output_dim": 2048}),
            ),
        )
    assert ours.num_parameters() == stock.num_parameters() > 2e9


def test_an_untied_head_is_read_from_the_checkpoint(oracle):
    checkpoint = Checkpoint(oracle.makers)
    config = read_config(checkpoint)
    config.text_config.tie_word_embeddings = False
    decoder = load_decoder(config, Weights(checkpoint, torch.device("cpu"), torch.float32))
    decoder.embed_tokens.weight.zero_()
    torch.testing.assert_close(decoder.logits(torch.eye(64)).T, oracle.model.lm_head.weight)


def test_the_forced_aligner_is_refused(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"thinker_config": {"classify_num": 5000}}))
    with pytest.raises(StartupError, match="forced aligner"):
        read_config(Checkpoint(tmp_path))
