"""Whisper on a tiny checkpoint that transformers wrote. Real weights are in test_whisper_speech."""

import asyncio
import json
import shutil

import numpy as np
import pytest
import torch

from mstar.errors import BadRequest, StartupError
from mstar.graph import Checkpoint, Tokenizer
from mstar.graph.transcription import TranscriptionSettings, find_loop
from mstar.model.whisper import config
from mstar.model.whisper.attempt import Decoder
from mstar.model.whisper.model import Whisper, WhisperOptions
from mstar.model.whisper.rules import TimestampRules
from mstar.model.whisper.words import split_words, warp
from mstar.protocol import Media
from tests.support.engines import (
    DEVICES,
    engine_for,
    reply_to,
    request_for,
    streaming,
    wait_until_idle,
)
from tests.support.graphs import Graph
from tests.support.samples import recording, tone
from tests.support.servers import wait_for

BOTH = ["segment", "word"]
POSITIONS = 80
ALIGNMENT_HEADS = [[0, 1], [1, 0], [1, 1]]


def sound(seconds, seed=0):
    """A warbling tone in noise, as 32-bit floats so that the file holds it exactly."""
    random = np.random.default_rng(seed)
    samples = tone(seconds, hertz=200 + 150 * seed) * (1 + tone(seconds, hertz=1 + seed)) / 2
    return (samples + random.normal(0, 0.02, len(samples))).astype(np.float32)


def audio(samples):
    return Media("audio", recording(samples, subtype="FLOAT"))


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """The checkpoint's folder, and the transformers model that saved it."""
    from transformers import GenerationConfig, WhisperConfig, WhisperForConditionalGeneration

    checkpoint = Checkpoint(tmp_path_factory.mktemp("whisper"))
    Whisper.write_configs(checkpoint, tiny=True)
    generation = checkpoint.read("generation_config.json", dict)
    end = generation["eos_token_id"]
    ids = {"pad_token_id": end, "bos_token_id": end, "eos_token_id": end}
    settings = checkpoint.read("config.json", dict) | ids | {"decoder_start_token_id": end + 1}
    model = WhisperForConditionalGeneration(
        WhisperConfig(**settings | {"max_target_positions": POSITIONS})
    )
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1:
            parameter.data.normal_(0, 2.5 * parameter[0].numel() ** -0.5, generator=generator)
        else:
            parameter.data.normal_(float(name.endswith("weight")), 0.2, generator=generator)
    generation |= {"alignment_heads": ALIGNMENT_HEADS, "is_multilingual": True}
    model.generation_config = GenerationConfig(**generation | ids, max_length=POSITIONS)
    model.requires_grad_(False).eval().save_pretrained(checkpoint.folder)
    model.set_attn_implementation("eager")
    return checkpoint.folder, model


def features_of(samples):
    from transformers import WhisperFeatureExtractor

    return WhisperFeatureExtractor()(samples, sampling_rate=16_000, return_tensors="pt")[
        "input_features"
    ]


def expected_tokens(model, samples, count, timestamps=(), language=None, task="transcribe"):
    generation = model.generation_config
    times = range(generation.no_timestamps_token_id + 1, model.config.vocab_size)
    tokens = model.generate(
        features_of(samples),
        language=language,
        task=task,
        max_new_tokens=count,
        return_timestamps=bool(timestamps),
        suppress_tokens=[*generation.suppress_tokens, *(() if timestamps else times)],
        force_unique_generate_call=True,
    )[0].tolist()
    return [t for t in tokens[3 if timestamps else 4 :] if t != generation.eos_token_id]


@pytest.fixture(scope="module", params=DEVICES)
async def engine(request, tiny):
    settings = {"max_audio_seconds": 600, "parallel_windows": 3}
    options = {"device": request.param, "dtype": "float32", "max_batch_tokens": 3}
    async with engine_for("whisper", tiny[0], model_kwargs=settings, **options) as engine:
        yield engine


async def test_tokens_match_transformers_alone_and_in_a_mixed_batch(engine, tiny):
    cases = [
        (sound(30, 0), {}),
        (sound(3, 1), {"language": "fr", "task": "translate"}),
        (sound(30, 2), {"timestamps": ["segment"]}),
        (sound(11, 3), {"timestamps": BOTH, "language": "en"}),
        (sound(20, 4), {"timestamps": ["word"], "task": "translate"}),
    ]

    async def ask(samples, options):
        return (await reply_to(engine, audio(samples), max_output_tokens=24, **options)).token_ids

    expected = [expected_tokens(tiny[1], samples, 24, **options) for samples, options in cases]
    assert len(set(map(tuple, expected))) == len(cases)
    assert [await ask(*case) for case in cases] == expected
    assert await asyncio.gather(*(ask(*case) for case in cases)) == expected
    assert (await wait_until_idle(engine)).workers[0].largest_batch["decoder"] > 2


def test_the_captured_timestamp_rules_ban_what_transformers_bans(tiny):
    from transformers.generation import WhisperTimeStampLogitsProcessor

    tokens = Checkpoint(tiny[0]).read("generation_config.json", config.GenerationConfig)
    first, vocab_size, rows = tokens.first_timestamp, tiny[1].config.vocab_size, 16
    reference = WhisperTimeStampLogitsProcessor(tiny[1].generation_config, begin_index=0)
    rules = TimestampRules(tokens, vocab_size, rows + 1, torch.device("cpu"))
    generator = torch.Generator().manual_seed(0)
    slots, history = torch.randperm(rows + 1, generator=generator), torch.full((rows, 1), first + 5)
    for slot in slots[:rows].tolist():
        rules.start(slot, "timed", [first + 5])
    rules.start(int(slots[rows]), "text", [7])
    restricted, graph = torch.zeros(rows + 1, vocab_size), Graph()
    graph.capture_begin(None)
    try:
        rules.advance(slots, chosen := rules.restrict(restricted, slots).argmax(1).int())
    finally:
        graph.capture_end()
    for _ in range(60):
        logits = 3 * torch.randn(rows + 1, vocab_size, generator=generator)
        logits[:, first:] -= torch.arange(vocab_size - first) / 400
        logits[:, tokens.suppress_tokens] = -torch.inf
        restricted.copy_(logits)
        graph.replay()
        assert torch.equal(restricted[:rows], reference(history, logits[:rows]))
        assert torch.equal(restricted[rows], logits[rows])
        history = torch.cat([history, chosen[:rows, None]], dim=1)
    assert 0.1 < (history >= first).float().mean() < 0.7


@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (9, 1), (30, 12), (25, 200)])
def test_time_warping_matches_transformers(shape):
    from transformers.models.whisper.generation_whisper import _dynamic_time_warping

    match = np.random.default_rng(0).normal(size=shape)
    rows, positions = _dynamic_time_warping(-match)
    assert warp(match) == positions[np.searchsorted(rows, range(shape[0]))].tolist()


async def test_word_times_follow_the_cross_attention_of_transformers(engine, tiny):
    from transformers.models.whisper.generation_whisper import _median_filter

    model, samples, whisper = tiny[1], sound(30, 5), engine.model
    asked = {"timestamps": BOTH, "language": "en", "max_output_tokens": 30}
    reply = await reply_to(engine, audio(samples), **asked)
    text = [token for token in reply.token_ids if token < whisper.tokens.first_timestamp]
    ids = torch.tensor([whisper.tokens.opening("en", "transcribe", timed=False) + text])
    seen = model(features_of(samples), decoder_input_ids=ids, output_attentions=True)
    weights = torch.stack([seen.cross_attentions[n][0, head] for n, head in ALIGNMENT_HEADS])
    weights = (weights - weights.mean(1, True)) / weights.std(1, keepdim=True, correction=0)
    edges = warp(_median_filter(weights, 7).mean(0)[3:].numpy())
    starts = [round(word["start"] / 0.02) for word in reply.metadata["words"]]
    assert len(set(starts)) > 3
    assert set(starts) <= set(edges)


def test_words_keep_their_characters_and_punctuation(tiny):
    tokenizer = Tokenizer(Checkpoint(tiny[0]))

    def split(language, *texts):
        found = split_words(tokenizer, list(map(tokenizer.encode, texts)), language)
        return [[(word.text.strip(), word.first, word.stop) for word in part] for part in found]

    # This tokenizer has one token per byte.
    assert split("zh", "你好。", "再") == [[("你", 0, 3), ("好。", 3, 6)], [("再", 9, 12)]]
    [words] = split("fr", " «Déjà vu», ah !")
    assert [word for word, *_ in words] == ["«Déjà", "vu»,", "ah", "!"]


async def test_a_loop_never_reaches_the_client(engine):
    """With a bonus for repeats, the decoder says one thing for ever."""
    stuck = {"frequency_penalty": -2, "presence_penalty": -2}
    clip = audio(sound(4))
    raw = await reply_to(engine, clip, ignore_eos=True, max_output_tokens=70, **stuck)
    assert (len(raw.token_ids), raw.usage.completion_tokens) == (70, 70)
    assert find_loop(raw.token_ids) is not None
    guarded = await reply_to(engine, clip, **stuck)
    assert (0 < len(guarded.token_ids) < 40, guarded.finish_reason) == (True, "stop")


def test_only_long_and_frequent_repeats_are_loops():
    sentence, other = list(range(100, 115)), list(range(200, 230))
    assert find_loop(other + sentence * 3) is None
    assert find_loop([*other, *[7, 8] * 20]) is None
    assert find_loop(other + sentence * 4 + other) == len(other + sentence)
    assert find_loop([*other, *[7] * 48]) == len(other) + 1


async def test_silence_never_reaches_the_model(engine):
    steps = (await wait_until_idle(engine)).workers[0].steps
    for samples in (np.zeros(1), np.full(16_000, 0.1), sound(95) * 1e-4):
        reply = await reply_to(engine, audio(samples), timestamps=BOTH)
        assert (reply.text, reply.finish_reason) == ("", "stop")
        assert reply.metadata == {"duration": len(samples) / 16_000, "segments": [], "words": []}
    assert (await wait_until_idle(engine)).workers[0].steps == steps


async def test_a_long_recording_lets_others_pass_and_leaves_nothing_when_aborted(engine):
    async with streaming(engine, audio(sound(590)), ignore_eos=True) as chunks:
        short = await reply_to(engine, audio(sound(2)), max_output_tokens=4)
        stats = await engine.stats()
        assert (len(short.token_ids), stats.running) == (4, 1)
        assert stats.workers[0].pages_used["cross_kv_cache"] <= 3 * 94
        assert (await anext(chunks)).metadata["duration"] == 590
    await wait_until_idle(engine)
    assert engine.model._recordings_in_progress == 0


async def test_long_recordings_share_a_few_windows_and_a_short_clip_passes_them(
    engine, monkeypatch
):
    hearing, most, attempt = set(), [0], Decoder.attempt

    async def counted(decoder, clip, *rest, **options):
        hearing.add(clip)
        most[0] = max(most[0], sum(other.seconds > 2 for other in hearing))
        try:
            return await attempt(decoder, clip, *rest, **options)
        finally:
            hearing.remove(clip)

    monkeypatch.setattr(Decoder, "attempt", counted)
    long = audio(sound(200))
    others = [asyncio.ensure_future(reply_to(engine, long, ignore_eos=True)) for _ in range(8)]
    await asyncio.to_thread(wait_for, lambda: engine.model._recordings_in_progress == 8, 60)
    await reply_to(engine, audio(sound(2)), max_output_tokens=4)
    assert not any(other.done() for other in others)
    for other in others:
        other.cancel()
    await wait_until_idle(engine, 30)
    assert most[0] == 3 if engine.model.on_cpu else most[0] >= 8


async def test_a_long_prompt_keeps_its_end(engine):
    # With the space before it, this fills the room for a prompt.
    end, asked = "and so they came home late that night.", {"max_output_tokens": 8, "logprobs": 0}
    short, long, other = [
        await reply_to(engine, audio(sound(2)), prompt, **asked)
        for prompt in (end[4:], "word " * 100_000 + end, end)
    ]
    assert (long.usage.prompt_tokens, len(long.token_ids)) == (POSITIONS // 2 + 4, 8)
    assert long.logprobs == other.logprobs != short.logprobs


FRENCH, TRANSLATE, TRANSCRIBE = 506, 507, 508
FORCED = {"forced_decoder_ids": [[1, FRENCH], [2, TRANSLATE]]}


@pytest.mark.parametrize(
    ("generation", "settings", "asked"),
    [
        ({"language": "french", "task": "translate"}, {}, {}),
        ({"language": "<|fr|>"}, {}, {"task": "translate"}),
        ({"language": "fr", "task": "translate"}, {}, {"language": "en", "task": "transcribe"}),
        ({"task": "translate"}, {}, {"language": "en"}),
        ({"task": "transcribe"} | FORCED, {}, {}),
        (FORCED, {}, {}),
        (FORCED, {}, {"language": "en"}),
        ({}, FORCED, {}),
        ({"forced_decoder_ids": [[1, None], [2, TRANSCRIBE]]}, FORCED, {}),
    ],
    ids=str,
)
def test_a_fine_tunes_language_and_task_are_those_of_transformers(
    tiny, tmp_path, generation, settings, asked
):
    from transformers import WhisperForConditionalGeneration

    folder = edited(tiny[0], tmp_path, generation, settings)
    reference = WhisperForConditionalGeneration.from_pretrained(folder)
    detected = reference.generation_config.lang_to_id["<|en|>"]
    reference.detect_language = lambda **_: torch.tensor([detected])
    said = reference.generate(
        features_of(tone()), max_new_tokens=1, force_unique_generate_call=True, **asked
    )
    model = Whisper(Checkpoint(folder), TranscriptionSettings())
    model.capacity["kv_cache"] = POSITIONS
    prompt = model.prepare(request_for(audio(tone())), WhisperOptions(**asked))
    assert model.tokens.opening(prompt.language or "en", prompt.task, False) == said[0, :4].tolist()


def edited(source, tmp_path, generation, settings):
    folder = shutil.copytree(source, tmp_path / "tuned")
    for name, changes in [("generation_config.json", generation), ("config.json", settings)]:
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | changes))
    return folder


def test_a_fine_tunes_unknown_language_is_refused(tiny, tmp_path):
    folder = edited(tiny[0], tmp_path, {"language": "german"}, {})
    with pytest.raises(StartupError, match="'german', which is not in its lang_to_id"):
        Whisper(Checkpoint(folder), TranscriptionSettings())


async def test_bad_requests_name_their_cause(engine):
    second = audio(tone())
    for parts, options, message in [
        ([], {}, "one recording, not 0"),
        ([second, second], {}, "one recording, not 2"),
        ([Media("audio", recording(np.zeros(601_000), 1000))], {}, "the limit of 600 s"),
        ([second], {"language": "klingon"}, "'klingon' is not a code"),
        ([second], {"timestamps": ["phoneme"]}, "timestamps.*phoneme"),
        ([second], {"timestamps": BOTH, "stop": "."}, "stop strings and timestamps"),
        ([second], {"timestamps": BOTH, "stop_token_ids": [1]}, "stop_token_ids cannot"),
        ([second], {"max_output_tokens": 77}, "at most 76"),
        ([Media("image", b"")], {}, "takes no image"),
    ]:
        with pytest.raises(BadRequest, match=message):
            await reply_to(engine, *parts, **options)
    for language in ("fr-CA", "French"):
        reply = await reply_to(engine, second, language=language, max_output_tokens=2)
        assert reply.metadata["language"] == "fr"


@pytest.mark.slow
async def test_other_layouts_give_the_same_times_from_a_pool_of_one_window(engine, tiny):
    """The encoder has a worker to itself, and the decoder two in tensor parallel."""
    groups = [
        {"node_names": ["audio_encoder"], "ranks": [2]},
        {"node_names": ["decoder"], "ranks": [0, 1], "tp_size": 2},
    ]
    layout = {"node_groups": groups, "rank_devices": dict.fromkeys(range(3), 0)}
    small = {"cross_kv_cache": {"max_num_pages": 94}, "kv_cache": {"max_num_pages": 2}}
    asked = {"timestamps": BOTH, "max_output_tokens": 20}

    def times(reply):
        return reply.token_ids, reply.metadata["words"]

    expected = times(await reply_to(engine, audio(sound(30, 2)), **asked))
    async with engine_for("whisper", tiny[0], resources=small, **layout) as other:
        short, long = await asyncio.gather(
            reply_to(other, audio(sound(30, 2)), **asked),
            reply_to(other, audio(sound(70)), timestamps=BOTH, ignore_eos=True),
        )
        await wait_until_idle(other)
    assert times(short) == expected
    assert len({segment["window_start"] for segment in long.metadata["segments"]}) == 3
