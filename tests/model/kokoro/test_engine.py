import asyncio
import io
import os
from pathlib import Path

import numpy as np
import pytest
import soundfile

from mstar.errors import BadRequest
from mstar.protocol import Media
from tests.conftest import ROOT
from tests.model.kokoro.checkpoints import CASES, RECORDING, SEED, write_real, write_tiny
from tests.support.checkpoints import WHISPER
from tests.support.engines import (
    DEVICES,
    chunks_of,
    engine_for,
    reply_to,
    streaming,
    wait_until_idle,
)
from tests.support.samples import recording, words
from tests.support.servers import is_gone, serving, wait_for

# Of the root mean square. The recording was made in float64.
TOLERANCE = 0.005
SENTENCES = [
    "The quick brown fox jumps over the lazy dog.",
    "Please close the window before you leave.",
    "Would you like some tea, or perhaps a glass of water?",
    "She walked along the river and watched the boats go by.",
    "Nothing is more pleasant than music on a summer evening!",
]


def samples_of(chunks):
    return np.frombuffer(b"".join(chunk.data for chunk in chunks), "<i2").astype(float)


async def say(engine, text, **options):
    return samples_of(await chunks_of(engine, text, **{"seed": SEED} | options))


def assert_sounds_the_same(actual, expected):
    assert len(actual) == len(expected)
    assert np.linalg.norm(actual - expected) < TOLERANCE * np.linalg.norm(expected)


async def assert_matches_the_recording(engine, together):
    asks = [
        say(
            engine,
            phonemes,
            phonemes=True,
            voice="+".join(f"{name}({weight})" for name, weight in blend.items()),
            speed=speed,
        )
        for phonemes, blend, speed in CASES
    ]
    answers = await asyncio.gather(*asks) if together else [await ask for ask in asks]
    for index, answer in enumerate(answers):
        assert_sounds_the_same(answer, np.load(RECORDING)[f"audio{index}"].astype(float))


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    write_tiny(folder := tmp_path_factory.mktemp("kokoro"))
    return folder


@pytest.fixture(scope="module", params=DEVICES)
async def engine(tiny, request):
    engine = engine_for("kokoro", tiny, device=request.param, dtype="float32")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NVIDIA_TF32_OVERRIDE", "0")
        await engine.start()
    yield engine
    await engine.close()


async def test_it_matches_the_makers_model_alone_and_in_a_mixed_batch(engine):
    await assert_matches_the_recording(engine, together=False)
    # A busy worker makes sure that some of them share a step.
    async with streaming(engine, "A long enough sentence to take a while. " * 50):
        await assert_matches_the_recording(engine, together=True)
    assert min((await wait_until_idle(engine)).workers[0].largest_batch.values()) > 1


async def test_the_nodes_may_be_on_two_workers(tiny):
    async with engine_for("kokoro", tiny, ["text_encoder", "decoder"]) as engine:
        await assert_matches_the_recording(engine, together=True)
        await wait_until_idle(engine)


async def test_each_sentence_is_a_chunk_and_none_is_lost(engine):
    sentences = ["Hi.", "Is anybody there at all?", "Yes!"]
    chunks = await chunks_of(engine, " ".join(sentences), seed=SEED)
    pieces = [samples_of([chunk]) for chunk in chunks if chunk.data]
    alone = [await say(engine, sentence) for sentence in sentences]
    assert list(map(len, pieces)) == list(map(len, alone))
    assert_sounds_the_same(pieces[0], alone[0])
    assert (chunks[0].metadata["sample_rate"], chunks[-1].finish_reason) == (24_000, "stop")


async def test_a_sentence_longer_than_the_model_takes_is_cut_between_words(engine):
    chunks = await chunks_of(engine, "wˈʌn " * 130, phonemes=True, speed=4)
    assert len([chunk for chunk in chunks if chunk.data]) == 2
    assert chunks[-1].usage.prompt_tokens == 130 * 5 - 2


async def test_the_seed_fixes_the_noise_and_each_sentence_has_its_own(engine):
    first, again, other = [await say(engine, "Hello. Hello.", seed=seed) for seed in (1, 1, 2)]
    assert np.array_equal(first, again)
    assert len(first) == len(other)
    assert not np.array_equal(first, other)
    assert not np.array_equal(*np.split(first, 2))
    assert not np.array_equal(*[await say(engine, "Hello.", seed=None) for _ in range(2)])


async def test_a_voice_may_be_named_in_several_ways(engine):
    for voices in [
        (None, "af_heart", "alloy", "af_heart+bm_fable(0)"),
        ("bm_fable", "fable", "bm_fable(0.5)"),
        ("af_heart+ef_dora", "af_heart,ef_dora", "af_heart (2) + ef_dora(1.5)+ef_dora(.5)"),
    ]:
        first, *rest = [await say(engine, "Water.", voice=voice) for voice in voices]
        assert all(np.array_equal(first, other) for other in rest)


async def test_the_first_voice_or_the_option_chooses_the_language(engine):
    for options, phonemes in [
        ({"voice": "af_heart+bm_fable"}, "wˈɔTəɹ"),
        ({"voice": "bm_fable+af_heart"}, "wˈɔːtə"),
        ({"voice": "jf_alpha", "language": "en-gb"}, "wˈɔːtə"),
    ]:
        given = await say(engine, phonemes, voice=options["voice"], phonemes=True)
        assert np.array_equal(await say(engine, "water", **options), given)


async def test_text_is_spoken_as_people_read_it(engine):
    for typed, reading in [
        ("# Fruit\n* **figs** 🎉\n* [plums](https://example.com)", "Fruit. figs. plums."),
        ("Climb Mt. Hood on Jan. 5.", "Climb Mount Hood on January fifth."),
        ("It is 2*3*4.", "It is two times three times four."),
        ("Say 你好.", "Say NiHao."),
    ]:
        assert np.array_equal(await say(engine, typed), await say(engine, reading)), typed
    given = await say(engine, "sˈA kˈOkəɹO nˈW.", phonemes=True)
    assert np.array_equal(await say(engine, "Say [Kokoro](/kˈOkəɹO/) now."), given)


async def test_text_with_nothing_to_say_is_a_short_silence(engine):
    for text in ("...", "---", "🎉", " ... ?! ** \0 \ud800"):
        assert (await say(engine, text)).tolist() == [0] * 6000
    assert (await say(engine, ", .", phonemes=True)).tolist() == [0] * 6000


async def test_bad_requests_name_their_cause(engine):
    for text, options, message in [
        ("", {}, "empty"),
        ("a " * 25_001, {}, "50002 characters, and may have 50000"),
        ("你好，世界。", {}, "'你' cannot be read in en-us"),
        ("hEllo", {"phonemes": True}, "'E' is not one of this model's phonemes"),
        ("a", {"phonemes": True, "language": "es"}, "cannot go with 'phonemes'"),
        ("a", {"language": "de"}, "language"),
        ("a", {"voice": "jf_alpha"}, "speaks Japanese"),
        ("a", {"voice": "af_hart"}, "did you mean 'af_heart'"),
        ("a", {"voice": "af_heart+../config"}, "unknown voice '../config'"),
        ("a", {"voice": "af_heart+"}, "neither a name nor a blend"),
        ("a", {"voice": "af_heart(-1)"}, "neither a name nor a blend"),
        ("a", {"voice": "af_heart(nan)"}, "neither a name nor a blend"),
        ("a", {"voice": "af_heart(0)+ef_dora(0)"}, "add up to zero"),
        ("a", {"speed": 0}, "speed"),
        ("a", {"temperature": 1}, "temperature"),
        ("a", {"raw": [1, 2]}, "not token ids"),
    ]:
        with pytest.raises(BadRequest, match=message):
            await chunks_of(engine, text, **options)


async def test_an_abort_stops_the_work_and_leaks_nothing(engine):
    before = (await wait_until_idle(engine)).workers[0].steps
    async with streaming(engine, "One more sentence. " * 1_000):
        pass
    assert (await wait_until_idle(engine, 30)).workers[0].steps - before < 200
    await assert_matches_the_recording(engine, together=False)


@pytest.mark.slow
def test_the_speech_route_streams_what_it_sends_whole():
    import openai

    with serving("kokoro", "--weights", "tiny") as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)

        def speech(kind, speed=1.0, voice="af_bella(2)+am_adam", **extra):
            ask = {"model": "kokoro", "input": "One. Two and three.", "response_format": kind}
            extra["seed"] = SEED
            return client.audio.speech.create(voice=voice, speed=speed, extra_body=extra, **ask)

        streamed = np.frombuffer(speech("pcm").content, "<i2")
        whole, rate = soundfile.read(io.BytesIO(speech("wav", stream=False).content), dtype="int16")
        assert rate == 24_000
        assert whole.any()
        assert np.array_equal(streamed, whole)
        slow = np.frombuffer(speech("pcm", speed=0.5).content, "<i2")
        # Whole frames show that the model slowed down, and that nothing stretched its output.
        assert len(slow) % 600 == 0
        assert len(slow) == pytest.approx(2 * len(whole), rel=0.2)
        with pytest.raises(openai.BadRequestError, match="unknown voice 'nobody'"):
            speech("wav", voice="af_bella+nobody")
        voices = client.get("/audio/voices", cast_to=object)
        assert (len(voices["voices"]), voices["default"]) == (54, "af_heart")
        family = server.family()
    wait_for(lambda: all(map(is_gone, family)), 30)


def word_errors(said, heard):
    row = list(range(len(heard) + 1))
    for count, word in enumerate(said, 1):
        above, row = row, [count]
        for index, other in enumerate(heard):
            row.append(min(above[index] + (word != other), above[index + 1] + 1, row[-1] + 1))
    return row[-1]


@pytest.fixture
def real(tmp_path):
    shared = ROOT.parent / "shared" / "data" / "voices" / "af_heart.bin"
    if not (voice := Path(os.environ.get("MSTAR_TEST_VOICE", shared))).is_file():
        pytest.skip("no voice; set MSTAR_TEST_VOICE to Kokoro's af_heart.bin")
    write_real(tmp_path, voice)
    return tmp_path


@pytest.mark.slow
async def test_whisper_understands_the_real_weights(real):
    async with engine_for("kokoro", real) as kokoro:
        spoken = await asyncio.gather(*(say(kokoro, sentence) for sentence in SENTENCES))
    clips = [Media("audio", recording(samples / 32768, 24_000)) for samples in spoken]
    async with engine_for("whisper", WHISPER) as whisper:
        heard = await asyncio.gather(*(reply_to(whisper, clip, language="en") for clip in clips))
    said, heard = words(" ".join(SENTENCES)), words(" ".join(reply.text for reply in heard))
    print(f"{word_errors(said, heard)} errors in {len(said)} words")
    assert word_errors(said, heard) < 0.05 * len(said), heard
