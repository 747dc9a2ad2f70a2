import asyncio
import hashlib
import string

import numpy as np
import openai
import pytest
import tokenizers
import torch
import yaml

from mstar.config.schema import parse_config
from mstar.deployment import Deployment
from mstar.errors import BadRequest
from mstar.graph import Checkpoint
from mstar.layers import Weights
from mstar.model.common.decoder.config import DecoderConfig
from mstar.model.orpheus.network import CodeWriter
from mstar.scheduler.dataflow import Dataflow
from mstar.scheduler.scheduler import Scheduler
from mstar.transport import messages as wire
from mstar.worker.loader import load_rank
from tests.conftest import ROOT
from tests.model.test_llama import LLAMA3_ROPE
from tests.support.checkpoints import write_tiny_decoder
from tests.support.engines import DEVICES, chunks_of, engine_for, streaming, wait_until_idle
from tests.support.graphs import stand_in_for_cuda_graphs
from tests.support.http import client_of
from tests.support.snac import Codec

VOCAB, BOS, END, FIRST_CODE, SEED = 156940, 128000, 128258, 128266, 11
SIZES = {"vocab_size": VOCAB, "hidden_size": 36, "rope_parameters": LLAMA3_ROPE}
# Each is too long to share a passage with another.
PASSAGES = [f"{word} {'and so on ' * 11}to the end." for word in ("One", "Two", "Three", "Four")]


def noise_seed(call):
    """The low bits of the key that the engine gives a request's nth call of the codec."""
    digest = hashlib.blake2b(f"{SEED}/snac_decoder/{call}".encode(), digest_size=8).digest()
    return (int.from_bytes(digest, "little") >> 1) % 2**32


class Oracle:
    """transformers' Llama, held to the order of a frame, and then the `snac` package."""

    def __init__(self, folder):
        self.folder = folder
        self._llm = write_tiny_decoder(folder, "llama", tie_word_embeddings=True, **SIZES)
        # So that speech ends by itself within a few frames.
        self._llm.lm_head.weight[END] *= 5
        self._llm.save_pretrained(folder, max_shard_size="500KB")
        self._tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        self._tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
            single="<s> $A", special_tokens=[("<s>", BOS)]
        )
        self._tokenizer.save(str(folder / "tokenizer.json"))
        self._codec = Codec(folder, encoder_dim=2, decoder_dim=64)

    def prompt(self, text, voice="tara"):
        words = self._tokenizer.encode(f"{voice}: {text}", add_special_tokens=False).ids
        return [128259, BOS, *words, 128009, 128260, 128261, 128257]

    def tokens(self, text, voice="tara", limit=500, endless=False):
        prompt = torch.tensor([self.prompt(text, voice)])

        def in_order(ids, scores):
            place = (ids.shape[1] - prompt.shape[1]) % 7
            banned = torch.ones(VOCAB, dtype=torch.bool)
            banned[FIRST_CODE + 4096 * place :][:4096] = False
            banned[END] = endless or place > 0
            return scores.masked_fill(banned, -torch.inf)

        output = self._llm.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            do_sample=False,
            repetition_penalty=1.3,
            max_new_tokens=limit,
            eos_token_id=END,
            pad_token_id=128263,
            logits_processor=[in_order],
        )
        return [token for token in output[0, prompt.shape[1] :].tolist() if token != END]

    def audio(self, *passages):
        """`passages` are lists of tokens."""
        parts = [self._codec.decode(tokens, noise_seed(n)) for n, tokens in enumerate(passages, 1)]
        return torch.cat(parts).numpy()


@pytest.fixture(scope="module")
def oracle(tmp_path_factory):
    return Oracle(tmp_path_factory.mktemp("orpheus"))


@pytest.fixture(scope="module")
def cases(oracle):
    """Texts and voices, with each passage's tokens."""
    asked = [(["Hi."], "tara"), (["Well <laugh> then. Héllo!"], "leo"), (PASSAGES, "mia")]
    return [(" ".join(ts), voice, [oracle.tokens(t, voice) for t in ts]) for ts, voice in asked]


@pytest.fixture(scope="module")
async def engine(oracle):
    async with shipped("orpheus_colocated", oracle.folder) as engine:
        yield engine
        await wait_until_idle(engine)


def shipped(name, weights, **config):
    groups = yaml.safe_load((ROOT / "configs" / f"{name}.yaml").read_text())["node_groups"]
    devices = {rank: 0 for group in groups for rank in group["ranks"]}
    return engine_for("orpheus", weights, node_groups=groups, rank_devices=devices, **config)


async def speak(engine, text, **options):
    """The samples, and the last chunk."""
    chunks = await chunks_of(engine, text, **{"temperature": 0, "seed": SEED} | options)
    return np.frombuffer(b"".join(chunk.data for chunk in chunks), "<i2") / 32767, chunks[-1]


def assert_same(samples, expected):
    """To within one step of 16-bit audio."""
    np.testing.assert_allclose(samples, expected, rtol=0, atol=1 / 32767)


async def check(engine, oracle, text, voice, passages):
    samples, last = await speak(engine, text, voice=voice)
    assert_same(samples, oracle.audio(*passages))
    assert (last.finish_reason, last.usage.completion_tokens) == ("stop", sum(map(len, passages)))


async def test_it_matches_the_oracles_alone_and_in_a_mixed_batch(engine, oracle, cases):
    assert sum(len(tokens) > 28 for *_, passages in cases for tokens in passages) >= 2
    for case in cases:
        await check(engine, oracle, *case)
    sampled = (speak(engine, "Hm.", temperature=1, max_output_tokens=30) for _ in range(2))
    await asyncio.gather(*(check(engine, oracle, *case) for case in cases), *sampled)
    largest = (await wait_until_idle(engine)).workers[0].largest_batch
    assert largest["LLM"] >= 5
    assert largest["snac_decoder"] >= 2


@pytest.mark.slow
@pytest.mark.parametrize("name", ["orpheus_pd_disaggregated", "orpheus_tp2"])
async def test_each_layout_matches_the_oracles(oracle, cases, name):
    async with shipped(name, oracle.folder, dist_timeout_s=120) as engine:
        await asyncio.gather(*(check(engine, oracle, *case) for case in cases))
        async with streaming(engine, " ".join(PASSAGES), ignore_eos=True):
            pass
        await wait_until_idle(engine)


@pytest.mark.slow
async def test_passages_advance_in_a_cache_that_holds_only_one(oracle, cases):
    longest = max(
        len(oracle.prompt(t)) + len(p) for t, p in zip(PASSAGES, cases[2][2], strict=True)
    )
    small = {"kv_cache": {"page_size": 16, "max_num_pages": longest // 16 + 3}}
    settings = {"resources": small, "model_kwargs": {"chunk_frames": 1}}
    async with shipped("orpheus_colocated", oracle.folder, **settings) as engine:
        await asyncio.gather(*(check(engine, oracle, *case) for case in cases))
        await wait_until_idle(engine)


@pytest.mark.parametrize("count", [1, 7, 27, 28, 34])
async def test_a_short_reply_keeps_every_whole_frame_and_reports_its_cut(engine, oracle, count):
    samples, last = await speak(engine, "Hi.", max_output_tokens=count, ignore_eos=True)
    assert len(samples) == count // 7 * 2048
    assert_same(samples, oracle.audio(oracle.tokens("Hi.", limit=count, endless=True)))
    assert last.finish_reason == "length"
    assert (last.usage.prompt_tokens, last.usage.completion_tokens) == (15, count)


async def test_a_reply_of_no_codes_ends(engine, oracle):
    texts = (letter * 30 for letter in string.ascii_lowercase)
    silent = next(text for text in texts if not oracle.tokens(text, limit=1))
    samples, last = await speak(engine, silent)
    assert (len(samples), last.finish_reason, last.usage.completion_tokens) == (0, "stop", 0)
    assert last.metadata == {"sample_rate": 24_000}


async def test_one_limit_covers_all_the_passages(engine, oracle, cases):
    text, voice, passages = cases[2]
    limit = sum(map(len, passages)) - 8
    samples, last = await speak(engine, text, voice=voice, max_output_tokens=limit)
    assert (last.finish_reason, last.usage.completion_tokens) == ("length", limit)
    assert last.usage.prompt_tokens == sum(len(oracle.prompt(t, voice)) for t in PASSAGES)
    # The last 3 frames differ, as they lack what would have followed.
    assert len(samples) == limit // 7 * 2048
    assert_same(samples[: -3 * 2048], oracle.audio(*passages)[: len(samples) - 3 * 2048])


async def test_a_passage_that_never_ends_is_cut(engine):
    samples, last = await speak(engine, "A", ignore_eos=True)
    assert (len(samples), last.finish_reason) == (52 * 2048, "length")


async def test_markdown_is_not_read_and_nothing_to_say_is_a_short_silence(engine):
    async def sound(text):
        chunks = await chunks_of(engine, text, seed=1, max_output_tokens=14)
        return b"".join(chunk.data for chunk in chunks)

    assert await sound("# **Hi** [you](https://example.com) 🎉") == await sound("Hi you.")
    assert await sound("---") == await sound("...") == bytes(engine.model.sample_rate // 2)


async def test_the_seed_decides_the_speech(engine):
    async def sampled(seed):
        options = {"temperature": 0.6, "max_output_tokens": 14, "ignore_eos": True}
        return (await speak(engine, "Hi.", seed=seed, **options))[0]

    alone = await sampled(1)
    same, other = await asyncio.gather(sampled(1), sampled(2))
    assert_same(same, alone)
    assert np.abs(other - alone).max() > 0.01


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        (" ", {}, "the text is empty"),
        ("a" * 20_001, {}, "20001 characters, and may have 20000"),
        ("Hi.", {"voice": "tarra"}, "did you mean 'tara'"),
        ("Hi.", {"max_output_tokens": 5000}, "ask for at most"),
        ("Hi.", {"logprobs": 1}, "logprobs"),
    ],
    ids=["empty", "long", "voice", "limit", "option"],
)
async def test_bad_requests_are_refused(engine, text, options, cause):
    with pytest.raises(BadRequest, match=cause):
        await speak(engine, text, **options)


async def test_aborts_leak_nothing(engine, oracle, cases):
    async def abandon(**options):
        async with streaming(engine, " ".join(PASSAGES * 3), ignore_eos=True, **options):
            pass

    await asyncio.gather(
        abandon(), abandon(max_output_tokens=500), check(engine, oracle, *cases[1])
    )
    await wait_until_idle(engine)


async def test_the_openai_package_gets_the_same_speech(engine, oracle, cases):
    text, _, passages = cases[1]
    async with client_of(engine) as http:
        client = openai.AsyncOpenAI(base_url=str(http.base_url.join("/v1")), api_key="none")
        reply = await client.audio.speech.create(
            model="orpheus",
            input=text,
            voice="onyx",
            response_format="pcm",
            extra_body={"temperature": 0, "seed": SEED},
        )
    assert_same(np.frombuffer(reply.content, "<i2") / 32767, oracle.audio(*passages))


@pytest.mark.parametrize("device", DEVICES)
@torch.inference_mode()
def test_every_codec_step_is_captured(oracle, cases, device, tmp_path, monkeypatch):
    """In one process, since on a CPU the graphs are stand-ins."""
    if device == "cpu":
        stand_in_for_cuda_graphs(monkeypatch.setattr)
    groups = [{"node_names": [n], "ranks": [r]} for r, n in enumerate(("snac_decoder", "LLM"))]
    config = {"model": "orpheus", "device": device, "node_groups": groups}
    config |= {"rank_devices": {0: 0, 1: 0}, "max_concurrent_requests": 4}
    deployment = Deployment(parse_config(config), Checkpoint(oracle.folder))
    loaded, sent = load_rank(deployment, 0, tmp_path, print), []
    dataflow = Dataflow(0, loaded.pools, lambda _, message: sent.append(message))
    scheduler, runner = Scheduler(dataflow, loaded.limits, 64), loaded.runner
    utterances = [passages[0] for *_, passages in cases]
    for request, tokens in enumerate(utterances):
        call = wire.Call(
            result=1, node="snac_decoder", forward="snac_chunk", seed=noise_seed(1), segments=[],
            inputs={}, refs={}, loop=wire.Loop(None, wire.Feed(2, 63, 28, True)), emit=3,
        )  # fmt: skip
        dataflow.handle(wire.Submit(request, [call, wire.RouteStream(3, [-1], None)]))
        dataflow.handle(wire.Items(request, 2, 0, tokens, None, wire.End("stop")))
    while plan := scheduler.schedule():
        scheduler.update_from_output(runner.collect(runner.launch(plan)))
    assert runner.captured_steps == runner.steps > 1
    for request, tokens in enumerate(utterances):
        samples = torch.cat([item for m in sent if m.request == request for item in m.items])
        # A GPU's convolutions use TF32.
        tolerance = 1e-5 if device == "cpu" else 0.01
        np.testing.assert_allclose(samples, oracle.audio(tokens), rtol=0, atol=tolerance)


def test_an_untied_head_is_read_from_its_own_matrix(tmp_path):
    reference = write_tiny_decoder(tmp_path, "llama", **SIZES | {"hidden_size": 6})
    checkpoint = Checkpoint(tmp_path)
    weights = Weights(checkpoint, torch.device("cpu"), torch.float32)
    llm = CodeWriter.load(checkpoint.read("config.json", DecoderConfig), weights)
    hidden = torch.randn(1, 6)
    logits = llm.logits(torch.cat([hidden, torch.zeros(1, 8)], 1))[0]
    allowed = [END, *range(FIRST_CODE, FIRST_CODE + 4096)]
    assert logits.isfinite().nonzero().flatten().tolist() == allowed
    torch.testing.assert_close(logits[allowed], reference.lm_head(hidden)[0, allowed])


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
async def test_tiny_weights_speak_in_a_voice_from_the_config(device):
    settings = {"voices": ["pierre", "marie"]}
    async with engine_for("orpheus", "tiny", device=device, model_kwargs=settings) as engine:
        samples, _ = await speak(engine, "Salut.", voice="marie", max_output_tokens=35)
        assert engine.model.voices.resolve("onyx") == "pierre"
    assert len(samples) == 5 * 2048
    assert samples.std() > 0
