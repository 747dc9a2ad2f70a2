"""Constrained decoding, through the engine."""

import asyncio
import json
import random

import jsonschema
import msgspec
import numpy as np
import pytest
import torch

from mstar.errors import BadRequest, RequestError
from mstar.graph import ChatOptions, Sampling
from mstar.sampling.sampler import Sampler
from mstar.sampling.structured_output import GrammarMask
from tests.support.checkpoints import SMOLLM, VOCAB
from tests.support.engines import DEVICES, engine_for, reply_to, request_for, wait_until_idle
from tests.support.tools import closed

SCHEMAS = [
    closed(name={"type": "string", "minLength": 8, "maxLength": 12}, ok={"type": "boolean"}),
    {"type": "array", "items": {"enum": ["é", 10, None]}, "minItems": 6, "maxItems": 8},
    {"type": "string", "pattern": "^[a-c]{9} [0-9]{9}$"},
    {"const": 7},
]
SAMPLED = {"temperature": 0.9, "top_k": 40, "top_p": 0.9, "repetition_penalty": 1.3}
TP2 = {
    "node_groups": [{"node_names": ["LLM"], "ranks": [0, 1], "tp_size": 2}],
    "rank_devices": {1: 0},
}


def shaped(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def ask(engine, number):
    """Every third is free."""
    shape = shaped(SCHEMAS[number % 4]) if number % 3 else {"max_output_tokens": 30}
    prompt = random.Random(number).choices(range(VOCAB - 1), k=5 + 3 * number)
    return reply_to(engine, raw=prompt, seed=number, frequency_penalty=0.5, **SAMPLED, **shape)


async def ask_crowd(engine):
    return await asyncio.gather(*(ask(engine, number) for number in range(12)))


@pytest.fixture(scope="module", params=DEVICES)
async def engine(request, tiny_llama):
    async with engine_for("llama", tiny_llama[0], device=request.param, dtype="float32") as engine:
        yield engine
        await wait_until_idle(engine)


@pytest.fixture(scope="module")
async def alone(engine):
    return [await ask(engine, number) for number in range(12)]


async def test_replies_match_their_schemas_alone_and_among_free_ones(engine, alone):
    for number, reply in enumerate(alone):
        if number % 3:
            jsonschema.validate(json.loads(reply.text), SCHEMAS[number % 4])
            assert reply.finish_reason == "stop"
    assert await ask_crowd(engine) == alone
    assert (await engine.stats()).workers[0].largest_batch["LLM"] > 4


async def test_each_token_is_the_best_that_the_grammar_allows(engine, tiny_llama):
    """The reference takes one step at a time, and applies the penalty itself."""
    prompt, options = [5, 6, 7], shaped(SCHEMAS[0]) | {"frequency_penalty": 0.7, "logprobs": 0}
    reply = await reply_to(engine, raw=prompt, **options)
    grammar = engine.model.sampling(msgspec.convert(options, ChatOptions)).grammar
    matcher = engine.model.grammars.compile(grammar).result().deep_copy()
    steps = tiny_llama[1](torch.tensor([prompt + reply.token_ids])).logits[0, len(prompt) - 1 :]
    counts = torch.zeros(VOCAB)
    for logits, token in zip(steps, [*reply.token_ids, reply.stop_token], strict=True):
        allowed = torch.tensor(list(matcher.compute_logit_bias())) > 0
        assert (logits - 0.7 * counts).where(allowed, -torch.inf).argmax() == token
        matcher.consume_token(token)
        counts[token] += 1
    unmasked = steps.log_softmax(1)[range(len(reply.token_ids)), reply.token_ids]
    assert [entry.chosen for entry in reply.logprobs] == pytest.approx(unmasked.tolist(), abs=1e-3)


async def test_a_cheap_schema_does_not_wait_for_a_burst_of_costly_ones(engine):
    def ask_for(schema):
        return reply_to(engine, "Hi", max_output_tokens=2, **shaped(schema))

    schemas = ({"type": "integer", "multipleOf": 1_000_003 + 2 * n} for n in range(40))
    costly = [asyncio.create_task(ask_for(schema)) for schema in schemas]
    await asyncio.sleep(0)
    assert (await ask_for({"const": "cheap"})).text.startswith('"')
    finished = sum(task.done() for task in costly)
    for task in costly:
        task.cancel()
    await asyncio.gather(*costly, return_exceptions=True)
    assert finished < 20


async def test_no_step_waits_for_a_grammar_that_is_slow_to_compile(engine, monkeypatch):
    # Past the trial's limit, so that it outlasts the free reply on any host.
    monkeypatch.setattr(engine.model.grammars, "check", lambda _: None)
    costly = shaped(
        closed(**{str(n): {"type": "integer", "multipleOf": n} for n in (65521, 65519)})
    )
    # On a GPU the first reply waits for kernels to compile.
    await reply_to(engine, "Hi", max_output_tokens=3, ignore_eos=True)
    call = await engine.submit(request_for("Hi", max_output_tokens=1, **costly))
    first = asyncio.ensure_future(anext(chunks := call.chunks()))
    await reply_to(engine, "Hi", max_output_tokens=3, ignore_eos=True)
    assert not first.done()
    assert (await first).text.startswith("{")
    await chunks.aclose()


def test_a_grammar_in_use_outlasts_any_number_of_others(engine):
    compile_grammar = engine.model.grammars.compile
    held = compile_grammar('start: "held"')
    for number in range(40):
        compile_grammar(f'start: "{number}"').result()
    assert compile_grammar('start: "held"') is held


async def test_a_cut_reply_says_so_and_an_endless_one_is_refused(engine):
    reply = await reply_to(engine, "Hi", max_output_tokens=3, **shaped(SCHEMAS[0]))
    assert (reply.text[0], reply.finish_reason) == ("{", "length")
    with pytest.raises(BadRequest, match="ignore_eos"):
        await reply_to(engine, "Hi", ignore_eos=True, **shaped(SCHEMAS[0]))


async def test_a_grammar_that_fails_midway_fails_alone(engine, alone):
    dead_end = closed(a={"enum": [1, 2]}, b={"$ref": "#/properties/b"})
    doomed = asyncio.ensure_future(reply_to(engine, "Hi", **shaped(dead_end)))
    assert await ask_crowd(engine) == alone
    with pytest.raises(RequestError, match="nothing matches") as raised:
        await doomed
    assert raised.value.status == 400


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout", [TP2, {"layout": ["LLM:prefill", "LLM:decode"]}], ids=["tp 2", "split"]
)
async def test_layouts_and_preemption_change_nothing(tiny_llama, alone, layout):
    cache = {"kv_cache": {"max_num_pages": 12}}
    async with engine_for(
        "llama", tiny_llama[0], resources=cache, max_batch_tokens=16, **layout
    ) as engine:
        # Who is preempted, if anyone, depends on how the arrivals fall.
        for _ in range(20):
            assert await ask_crowd(engine) == alone
            workers = (await wait_until_idle(engine)).workers.values()
            if sum(worker.counters.get("recomputes", 0) for worker in workers) > 1:
                return
    pytest.fail("the pool never ran short")


@pytest.mark.slow
async def test_real_weights_fill_in_a_schema():
    schema = closed(capital={"type": "string"})
    async with engine_for("llama", SMOLLM) as engine:
        question = "What is the capital of France? Answer in JSON."
        reply = await reply_to(engine, question, max_output_tokens=40, **shaped(schema))
    assert json.loads(reply.text) == {"capital": "Paris"}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_gpu_kernel_samples_the_same_allowed_tokens(monkeypatch):
    """Without a GPU, Triton interprets it. Fewer tokens are allowed than top-k would keep."""
    from mstar.sampling import kernels as sampling_kernels

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    logits = torch.randn(4, 100, generator=torch.Generator().manual_seed(0)).bfloat16()
    allowed = np.array([[0, 1 << 3, 0, 0], [-(2**31), 0, 0, 1], [0, 0, 0xFF, 0], [0, -1, 0, 0]])

    def sample(device):
        sampler = Sampler(100, 4, {}, device)
        for slot in range(4):
            sampler.start(slot, Sampling(grammar="any", **SAMPLED), slot, [], [])
        rows = torch.from_numpy(sampler.describe([0, 1, 2, 3], [9] * 4)).to(device)
        return sampler.sample(logits.to(device), rows, [GrammarMask([], allowed, {})])[0].tolist()

    on_host = sample(torch.device("cpu"))
    assert all(allowed[row, token // 32] >> token % 32 & 1 for row, token in enumerate(on_host))
    monkeypatch.setattr("mstar.sampling.sampler.sample_on_host", sampling_kernels.sample)
    assert sample(device) == on_host
