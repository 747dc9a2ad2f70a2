import asyncio

import httpx
import numpy as np
import pytest
import soundfile
import torch

from mstar.errors import BadRequest
from mstar.model.whisper.features import LogMel
from mstar.protocol import Media
from tests.support.checkpoints import WHISPER
from tests.support.engines import engine_for, reply_to, wait_until_idle
from tests.support.samples import recording, tone, words
from tests.support.servers import serving


@pytest.mark.parametrize("bins", [80, 128])
def test_log_mel_matches_transformers(bins):
    from transformers import WhisperFeatureExtractor

    samples = [tone(2) + np.random.default_rng(0).normal(0, 0.05, 32_000), np.zeros(100)]
    expected = WhisperFeatureExtractor(bins)(samples, sampling_rate=16_000).input_features
    actual = LogMel(bins, 480_000)([torch.tensor(clip).float() for clip in samples])
    np.testing.assert_allclose(actual, expected, atol=1e-3)


async def test_bad_requests_name_their_cause():
    second = Media("audio", recording(tone()))
    async with engine_for("whisper", "tiny") as engine:
        for parts, options, message in [
            ([], {}, "one recording, not 0"),
            ([second, second], {}, "one recording, not 2"),
            ([Media("audio", recording(tone(31)))], {}, "longer than the limit of 30 s"),
            ([second], {"language": "klingon"}, "'klingon' is not a code"),
            ([second, "a" * 300], {}, "may have 223"),
            ([Media("image", b"")], {}, "takes no image"),
        ]:
            with pytest.raises(BadRequest, match=message):
                await reply_to(engine, *parts, **options)
        assert (await reply_to(engine, second, language="en-GB", max_output_tokens=2)).usage


@pytest.fixture(scope="module")
def cases(clips):
    """Samples, a hint, options, and the tokens that transformers gives for them."""
    from transformers import WhisperForConditionalGeneration, WhisperProcessor

    processor = WhisperProcessor.from_pretrained(WHISPER)
    reference = WhisperForConditionalGeneration.from_pretrained(WHISPER, dtype=torch.float32)
    one, two, three = (soundfile.read(path, dtype="float32")[0] for path, _ in clips[:3])
    cases = []
    for samples, hint, options in [
        (one, "", {}),
        (two, "", {}),
        (three, "", {"language": "en"}),
        (np.concatenate([one, two, three]), "", {}),
        (one[:20_000], "", {}),
        (two, "Edward Ferrars, cold hearted and ill disposed", {}),
        (one, "", {"language": "fr", "task": "translate"}),
        (three, "", {"language": "de"}),
    ]:
        features = processor(samples, sampling_rate=16_000, return_tensors="pt").input_features
        extra = {"prompt_ids": processor.get_prompt_ids(hint, return_tensors="pt")} if hint else {}
        tokens = reference.generate(
            features, max_new_tokens=40, **{"task": "transcribe"} | options, **extra
        )
        cases.append((samples, hint, options, tokens[0].tolist()))
    return cases


@pytest.mark.slow
@pytest.mark.parametrize("max_batch_tokens", [4096, 3], ids=["whole", "chunked"])
async def test_real_weights_match_transformers(cases, max_batch_tokens):
    async def ask(samples, hint, options, _):
        audio = Media("audio", recording(samples, subtype="FLOAT"))
        return (await reply_to(engine, audio, hint, max_output_tokens=40, **options)).token_ids

    expected = [case[-1] for case in cases]
    async with engine_for("whisper", WHISPER, max_batch_tokens=max_batch_tokens) as engine:
        assert [await ask(*case) for case in cases] == expected
        assert await asyncio.gather(*(ask(*case) for case in cases)) == expected
        batches = (await wait_until_idle(engine)).workers[0].largest_batch
    assert min(batches.values()) > 1


@pytest.mark.slow
def test_the_openai_client_gets_the_right_transcripts(clips):
    import openai

    with serving(WHISPER) as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
        create = client.audio.transcriptions.create
        for path, transcript in clips:
            text = create(model="whisper-1", file=path).text
            assert words(text) == words(transcript)
        assert create(model="any", file=path, response_format="text", temperature=0) == f"{text}\n"
        *deltas, done = create(model="any", file=path, language="en", stream=True)
        assert "".join(event.delta for event in deltas) == done.text == text == text.strip()
        upload = {"files": ("CLIP.bin", path.read_bytes())}
        whole = httpx.post(f"{server.url}/generate", files=upload, data={"streaming": "false"})
        assert whole.json()["outputs"]["text"][-1]["metadata"]["finish_reason"] == "stop"
