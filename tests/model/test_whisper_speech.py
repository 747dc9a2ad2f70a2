"""Whisper with real weights on recorded speech, through the engine and OpenAI's client."""

import asyncio
import io
import itertools
import re

import av
import numpy as np
import openai
import pytest

from mstar.media.sound.voice_activity import VoiceActivity
from mstar.protocol import Media
from tests.support.checkpoints import WHISPER, real_reference
from tests.support.engines import engine_for, reply_to, wait_until_idle
from tests.support.http import client_of
from tests.support.samples import b64, recording, words
from tests.support.speech import RATE, compare, espeak, joined, read_clip

# The client marks its translation call as deprecated.
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:deprecated")]
BOTH = ["segment", "word"]


@pytest.fixture(scope="module")
async def engine():
    async with engine_for("whisper", WHISPER) as engine:
        yield engine


@pytest.fixture(scope="module")
async def http(engine):
    async with client_of(engine) as client:
        yield client


@pytest.fixture(scope="module")
def api(http):
    url = f"{http.base_url}/v1"
    options = {"max_retries": 0, "_strict_response_validation": True}
    return openai.AsyncOpenAI(base_url=url, api_key="none", **options).audio


def audio(samples):
    return Media("audio", recording(samples, subtype="FLOAT"))


def upload(samples):
    return {"model": "whisper-1", "file": ("a.wav", recording(samples))}


async def test_tokens_match_transformers_alone_and_in_a_mixed_batch(engine, clips):
    from transformers import WhisperForConditionalGeneration, WhisperProcessor

    processor = WhisperProcessor.from_pretrained(WHISPER)
    reference = real_reference(WhisperForConditionalGeneration, WHISPER)
    one, two, three = (read_clip(path)[0] for path, _ in clips[:3])
    cases = [
        (one, "", {}),
        (np.concatenate([one, two, three]), "", {"timestamps": ["segment"]}),
        (two, "Edward Ferrars, cold hearted", {"language": "en", "timestamps": ["word"]}),
        (one, "", {"language": "fr", "task": "translate"}),
    ]

    def transcribe(samples, hint, options):
        features = processor(samples, sampling_rate=RATE, return_tensors="pt").input_features
        tokens = reference.generate(
            features,
            language=options.get("language"),
            task=options.get("task", "transcribe"),
            return_timestamps="timestamps" in options,
            prompt_ids=processor.get_prompt_ids(hint, return_tensors="pt") if hint else None,
        )
        return tokens[0].tolist()

    async def ask(samples, hint, options):
        return (await reply_to(engine, audio(samples), hint, **options)).token_ids

    expected = [transcribe(*case) for case in cases]
    assert [await ask(*case) for case in cases] == expected
    assert await asyncio.gather(*(ask(*case) for case in cases)) == expected
    assert min((await wait_until_idle(engine)).workers[0].largest_batch.values()) > 1


async def test_ten_minutes_lose_no_sentence_and_do_not_drift(api, clips):
    samples, sentences = joined(clips, 600, longest_pause=1.5)
    reply = await api.transcriptions.create(
        **upload(samples), response_format="verbose_json", timestamp_granularities=BOTH
    )
    timed = [word.model_dump() for word in reply.words]
    shares, errors = zip(*(compare(sentence, timed) for sentence in sentences), strict=True)
    offsets = [np.median(of_sentence) for of_sentence in errors]
    # Where a segment opens with a sentence's first word, how far it is from that word.
    starts = [
        min(abs(segment.start - sentence[0][1]) for sentence in sentences)
        for segment in reply.segments
        if words(segment.text)[0] in {sentence[0][0] for sentence in sentences}
    ]
    figures = {
        "sentences": len(sentences),
        "least share heard": min(shares),
        "worst offset": np.abs(offsets).max(),
        "median error": np.median(np.abs(np.concatenate(errors))),
        "segment starts (median, worst)": np.quantile(starts, [0.5, 1]),
        "extra words": len(words(reply.text)) / sum(map(len, sentences)) - 1,
    }
    print(figures)
    assert figures["least share heard"] > 0.6
    assert figures["worst offset"] < 0.3
    assert figures["median error"] < 0.2
    assert np.median(starts) < 0.3
    assert abs(figures["extra words"]) < 0.05
    assert (reply.language, reply.duration) == ("english", pytest.approx(len(samples) / RATE))
    assert "".join(segment.text for segment in reply.segments).strip() == reply.text
    assert [word.word for word in reply.words] == reply.text.split()
    for items in (reply.segments, reply.words):
        times = [time for item in items for time in (item.start, item.end)]
        assert all(a <= b + 0.011 for a, b in itertools.pairwise([0, *times, reply.duration]))


async def test_a_sentence_that_is_truly_repeated_is_kept_each_time(engine, clips):
    samples, _ = read_clip(clips[0][0])
    reply = await reply_to(engine, audio(np.tile(samples, 7)), timestamps=["segment"])
    assert words(reply.text).count("young") == 7


def missing(text, *sentences):
    """The sentences whose key word is not in the text."""
    return [n for n in sentences if ("young", "selfish", "might")[n] not in words(text)]


def spoken(clips, *sentences, pause=1.0):
    """Each sentence is a number and its gain in dB."""
    gap = np.zeros(round(pause * RATE))
    scaled = [read_clip(clips[n][0])[0] * 10 ** (gain / 20) for n, gain in sentences]
    return np.concatenate([part for sentence in scaled for part in (sentence, gap)])


@pytest.mark.parametrize(
    ("sentences", "pause"),
    [
        ([(1, 0), (0, -20), (2, -20)], 1.0),
        ([(2, 0), (1, -14), (0, -14)], 0),
        ([(2, 0), (0, -25), (1, 0)], 1.5),
        ([(0, -55), (1, -55), (2, -55)], 0.5),
    ],
    ids=str,
)
async def test_quiet_sentences_are_kept_in_every_format(api, clips, sentences, pause):
    file = upload(spoken(clips, *sentences, pause=pause))
    plain, verbose = await asyncio.gather(
        api.transcriptions.create(**file),
        api.transcriptions.create(**file, response_format="verbose_json"),
    )
    assert missing(plain.text, 0, 1, 2) == missing(verbose.text, 0, 1, 2) == []


async def test_a_long_prompt_does_not_take_the_place_of_the_speech(api, clips):
    earlier = " ".join(
        f"On day {n} we walked to the village and came home late." for n in range(40)
    )
    file = {"model": "whisper-1", "file": clips[0][0]}
    reply = await api.transcriptions.create(**file, prompt=earlier)
    assert (words(reply.text), reply.usage.input_tokens) == (words(clips[0][1]), 228)


def music(seconds):
    """Plucked notes, four a second."""
    time, notes = np.arange(RATE // 4) / RATE, np.random.default_rng(0).integers(0, 13, 4 * seconds)
    pitches = 220 * 2 ** (notes[:, None] / 12)
    tones = sum(np.sin(2 * np.pi * pitches * time * k) / k for k in (1, 2, 3))
    return (0.1 * tones * np.exp(-6 * time)).reshape(-1)


async def test_opening_music_gives_neither_the_language_nor_words(api, clips):
    file = upload(np.concatenate([music(35), spoken(clips, (1, 0))]))
    reply = await api.transcriptions.create(**file, response_format="verbose_json")
    assert (reply.language, missing(reply.text, 1)) == ("english", [])
    assert words(reply.text)[0] == "unless"


async def test_each_window_has_its_own_language(engine, clips):
    text = "Bonjour. Nous allons à la gare, parce que le train pour Paris part dans dix minutes."
    english = spoken(clips, (0, 0), (1, 0), (2, 0), (1, 0), (0, 0))
    samples = np.concatenate([english, np.zeros(31 * RATE - len(english)), espeak(text, "fr")])
    reply = await reply_to(engine, audio(samples))
    assert (missing(reply.text, 0, 1, 2), reply.metadata["language"]) == ([], "en")
    assert len({"nous", "la", "le", "que", "pour", "dans"} & set(words(reply.text))) >= 3


async def test_ordinary_clips_never_pay_for_the_voice_detector(engine, clips, monkeypatch):
    monkeypatch.delattr(VoiceActivity, "hear")
    replies = [reply_to(engine, Media("audio", path.read_bytes())) for path, _ in clips[:3]]
    assert missing(" ".join(reply.text for reply in await asyncio.gather(*replies)), 0, 1, 2) == []


async def test_a_browsers_recording_is_taken_as_a_data_url(http, clips):
    with av.open(file := io.BytesIO(), "w", "webm", {"live": "1"}) as container:
        stream = container.add_stream("libopus", RATE, layout="mono")
        frame = av.AudioFrame.from_ndarray(read_clip(clips[0][0])[0][None], "flt", "mono")
        frame.sample_rate = RATE
        container.mux(stream.encode(frame) + stream.encode(None))
    url = f"data:video/webm;codecs=vp8,opus;base64,{b64(file.getvalue())}"
    # Dynamo's frontend adds the `detail`.
    for kind, value in [
        ("video_url", {"url": url, "detail": None}),
        ("input_audio", {"data": url}),
    ]:
        body = {"messages": [{"role": "user", "content": [{"type": kind, kind: value}]}]}
        reply = (await http.post("/v1/chat/completions", json=body)).raise_for_status().json()
        assert missing(reply["choices"][0]["message"]["content"], 0) == []


async def test_token_limits_and_stop_strings_span_the_windows(engine, clips):
    (one, _), (two, _) = read_clip(clips[0][0]), read_clip(clips[1][0])
    both = audio(np.concatenate([one, np.zeros(30 * RATE), two]))
    cut = await reply_to(engine, both, max_output_tokens=18)
    assert (len(cut.token_ids), cut.finish_reason) == (18, "length")
    assert words(cut.text)[-4:] == ["man", "unless", "to", "be"]
    stopped = await reply_to(engine, both, stop="man. Unless")
    assert (words(stopped.text)[-1], stopped.finish_reason) == ("young", "stop")
    await wait_until_idle(engine)


async def test_silence_and_noise_give_empty_text(api):
    noise = np.random.default_rng(0).normal(0, 0.02, 10 * RATE)
    for samples in (np.zeros(40 * RATE), noise):
        assert (await api.transcriptions.create(**upload(samples))).text == ""
        reply = await api.transcriptions.create(**upload(samples), response_format="verbose_json")
        assert (reply.text, reply.segments) == ("", [])
    silent = upload(np.zeros(RATE))
    assert await api.transcriptions.create(**silent, response_format="srt") == ""
    assert await api.transcriptions.create(**silent, response_format="vtt") == "WEBVTT\n\n"
    [done] = [event async for event in await api.transcriptions.create(**silent, stream=True)]
    assert (done.type, done.text) == ("transcript.text.done", "")


async def test_every_format_has_every_word(api, clips):
    (one, _), (two, times) = read_clip(clips[0][0]), read_clip(clips[1][0])
    file = upload(np.concatenate([one, np.zeros(70 * RATE - len(one)), two]))

    async def ask(shape, **rest):
        reply = await api.transcriptions.create(**file, response_format=shape, **rest)
        return [event async for event in reply] if rest else reply

    json, text, verbose, srt, vtt, (*deltas, done) = await asyncio.gather(
        *map(ask, ("json", "text", "verbose_json", "srt", "vtt")), ask("json", stream=True)
    )
    assert {"young", "selfish"} < set(words(json.text))
    assert json.text == verbose.text == done.text == text.removesuffix("\n")
    assert (len(deltas) > 1, "".join(event.delta for event in deltas)) == (True, json.text)
    assert verbose.segments[-1].end == pytest.approx(70 + times[-1][2], abs=0.5)
    assert (verbose.words, verbose.usage.seconds) == (None, 76)
    cue = r"(\d\d):(\d\d):(\d\d{0}\d\d\d) --> \d\d:\d\d:\d\d{0}\d\d\d\n(.+)\n\n"
    for subtitles, pattern in [
        (srt, r"\d+\n" + cue.format(",")),
        (vtt.removeprefix("WEBVTT\n\n"), cue.format(r"\.")),
    ]:
        assert re.fullmatch(f"({pattern})+", subtitles)
        cues = [
            (3600 * int(h) + 60 * int(m) + float(s.replace(",", ".")), line)
            for h, m, s, line in re.findall(pattern, subtitles)
        ]
        assert cues == [(pytest.approx(s.start), s.text.strip()) for s in verbose.segments]


async def test_a_short_clip_on_every_route(api, http, clips):
    path, transcript = clips[0]
    file = {"model": "whisper-1", "file": path}
    plain = await api.transcriptions.create(**file, include=["logprobs"], temperature=0)
    assert words(plain.text) == words(transcript)
    assert "".join(entry.token for entry in plain.logprobs).strip() == plain.text
    assert plain.usage.output_tokens == len(plain.logprobs) + 1
    timed = await api.transcriptions.create(
        **file, response_format="verbose_json", timestamp_granularities=["word"]
    )
    assert ([word.word for word in timed.words], timed.segments) == (plain.text.split(), None)
    translated = await api.translations.create(**file, response_format="verbose_json")
    assert (translated.language, translated.task) == ("english", "translate")
    assert words(translated.segments[0].text) == words(transcript)
    assert words((await api.translations.create(**file)).text) == words(transcript)

    form = {"streaming": "false", "model_kwargs": '{"timestamps": ["word"]}'}
    native = await http.post("/generate", files={"files": ("x.bin", path.read_bytes())}, data=form)
    found = native.json()["outputs"]["text"][-1]["metadata"]
    assert (found["language"], found["words"]) == ("en", [w.model_dump() for w in timed.words])

    cut = await api.transcriptions.with_raw_response.create(
        **file, extra_body={"max_output_tokens": 2}
    )
    assert (cut.headers["x-finish-reason"], cut.parse().text) == ("length", "He was")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"response_format": "diarized_json"}, "choices are: json, srt, text, verbose_json"),
        ({"timestamp_granularities": ["word"]}, "need the response_format 'verbose_json'"),
        ({"response_format": "srt", "timestamp_granularities": ["word"]}, "'verbose_json'"),
        ({"response_format": "verbose_json", "timestamp_granularities": ["line"]}, "'line'"),
        ({"response_format": "vtt", "stream": True}, "a stream has text only"),
        ({"response_format": "text", "include": ["logprobs"]}, "needs the response_format"),
        ({"known_speaker_names": ["a"]}, "'known_speaker_names' is not supported"),
        ({"extra_body": {"langauge": "en"}}, "did you mean 'language'"),
        ({"extra_body": {"logprobs": 1}}, r"use include\[\]"),
        ({"extra_body": {"request_id": "a b"}}, "request_id may have"),
        ({"temperature": -1}, "temperature"),
        ({"language": "xx", "stream": True}, "'xx' is not a code"),
        ({"file": ("a.wav", b"RIFF")}, "audio 'a.wav' is corrupt"),
    ],
)
async def test_bad_requests_get_openais_error(api, fields, message):
    with pytest.raises(openai.BadRequestError) as caught:
        await api.transcriptions.create(**upload(np.zeros(9)) | fields)
    assert caught.value.type == "invalid_request_error"
    assert re.search(message, caught.value.body["message"])


async def test_the_translation_route_only_translates(api):
    with pytest.raises(openai.BadRequestError, match="the task of this route"):
        await api.translations.create(**upload(np.zeros(9)), extra_body={"task": "transcribe"})
