"""logit_bias, min_tokens, prompt_logprobs and echo against transformers, and the rest of vLLM's."""

import asyncio
import json
import random

import pytest
import torch

from mstar.engine import PagesStored
from tests.support.checkpoints import END_TOKEN, VOCAB, greedy
from tests.support.engines import engine_for, reply_to, wait_until_idle
from tests.support.graphs import stand_in_for_cuda_graphs
from tests.support.http import client_of

pytestmark = pytest.mark.slow

PROMPTS = [random.Random(n).choices(range(VOCAB - 1), k=n) for n in (1, 2, 17, 48, 49, 200)]
ENDING = {str(END_TOKEN): 100}
TP2 = [{"node_names": ["LLM"], "ranks": [0, 1], "tp_size": 2}]


def logprobs_of(reference, ids):
    return reference(torch.tensor([ids])).logits[0].log_softmax(1)


def check_scores(reference, ids, scores, count, tolerance=1e-3):
    assert (len(scores), scores[0]) == (len(ids), None)
    for token, entry, row in zip(ids[1:], scores[1:], logprobs_of(reference, ids), strict=False):
        assert list(entry)[0] == str(token)  # noqa: RUF015
        assert {*entry} == {*map(str, [token, *row.topk(count).indices.tolist()])}
        for number, found in entry.items():
            value = row[int(number)].item()
            assert found["logprob"] == pytest.approx(value, abs=tolerance)
            assert (
                (row > value + tolerance).sum() < found["rank"] <= (row > value - tolerance).sum()
            )


async def check_batch(engine, reference):
    """All kinds of request share steps, and each equals what transformers gives it alone."""
    cases = []
    for ids in PROMPTS:
        plain = greedy(reference, ids, 16)
        bias = {plain[0]: -100.0, plain[3]: -2.5, 7: 3.0}
        biased = {"sequence_bias": [[[token], value] for token, value in bias.items()]}
        asked = {"logit_bias": {str(token): value for token, value in bias.items()}}
        ends = {"sequence_bias": [[[END_TOKEN], 100.0]]}
        stopped = greedy(reference, ids, 16, min_new_tokens=4, eos_token_id=[END_TOKEN, plain[2]])
        stopped = stopped[: stopped.index(plain[2])] if plain[2] in stopped else stopped
        cases += [
            (ids, {"prompt_logprobs": 2}, plain),
            (ids, asked, greedy(reference, ids, 16, **biased)),
            (
                ids,
                {"logit_bias": ENDING, "min_tokens": 5},
                greedy(reference, ids, 16, min_new_tokens=5, **ends),
            ),
            (ids, {"stop_token_ids": [plain[2]], "min_tokens": 4}, stopped),
        ]
    replies = await asyncio.gather(
        *(reply_to(engine, raw=ids, max_output_tokens=16, **options) for ids, options, _ in cases)
    )
    for (ids, options, expected), reply in zip(cases, replies, strict=True):
        assert reply.token_ids == expected, options
        if "prompt_logprobs" in options:
            assert reply.metadata["prompt_token_ids"] == ids
            check_scores(reference, ids, reply.metadata["prompt_logprobs"], 2)
    assert {len(reply.token_ids) for reply in replies[2::4]} == {5}
    return (await wait_until_idle(engine)).workers[0]


async def test_they_match_transformers_in_graphs_and_through_preemption(tiny_llama, monkeypatch):
    stand_in_for_cuda_graphs(monkeypatch.setattr)
    folder, reference = tiny_llama
    config = {"max_batch_tokens": 24, "max_concurrent_requests": 8}
    config["resources"] = {"kv_cache": {"max_num_pages": 14}}
    async with engine_for("llama", folder, **config) as engine:
        stats = await check_batch(engine, reference)
    assert stats.counters["recomputes"] and stats.counters["prefix_hit_tokens"]  # noqa: PT018
    assert stats.captured_steps == stats.steps


async def test_they_match_transformers_under_tensor_parallelism(tiny_llama):
    folder, reference = tiny_llama
    layout = {"node_groups": TP2, "rank_devices": {0: 0, 1: 0}}
    async with engine_for("llama", folder, **layout) as engine:
        ids, options = PROMPTS[-1], {"logit_bias": ENDING, "min_tokens": 3, "prompt_logprobs": 0}
        reply = await reply_to(engine, raw=ids, **options)
    assert reply.token_ids == greedy(reference, ids, 3)
    check_scores(reference, ids, reply.metadata["prompt_logprobs"], 0)


@pytest.mark.gpu
async def test_they_stay_in_cuda_graphs(tiny_llama):
    folder, reference = tiny_llama
    async with engine_for("llama", folder, device="cuda", max_batch_tokens=160) as engine:
        ids, limit = PROMPTS[-1], {"max_output_tokens": 12}
        scored, unranked, forced, ended = await asyncio.gather(
            reply_to(engine, raw=ids, prompt_logprobs=3, **limit),
            reply_to(engine, raw=ids, prompt_logprobs=0, **limit),
            reply_to(engine, raw=ids, logit_bias={"7": 100}, temperature=1, **limit),
            reply_to(engine, raw=ids, logit_bias=ENDING, min_tokens=5, **limit),
        )
        stats = (await wait_until_idle(engine)).workers[0]
    assert (forced.token_ids, len(ended.token_ids), ended.finish_reason) == ([7] * 12, 5, "stop")
    assert stats.captured_steps == stats.steps
    expected = logprobs_of(reference, ids)[range(len(ids) - 1), ids[1:]]
    for reply in (scored, unranked):
        entries = zip(ids[1:], reply.metadata["prompt_logprobs"][1:], strict=True)
        found = torch.tensor([entry[str(token)]["logprob"] for token, entry in entries])
        assert (found - expected).norm() < 0.1 * (expected - expected.mean()).norm()


async def test_the_routes(tiny_llama):
    folder, reference = tiny_llama
    async with engine_for("llama", folder) as engine, client_of(engine) as http:
        await check_echo(engine, http, reference)
        await check_chat(engine, http, reference)
        await check_text_options(engine, http)
        await check_cache_salt(engine)


async def complete(http, **body):
    response = await http.post("/v1/completions", json={"max_tokens": 8} | body)
    assert response.is_success, response.text
    return response.json()


async def check_echo(engine, http, reference):
    """As lm-evaluation-harness asks. The last entry is generated, even if it is the end token."""
    decode, prompts = engine.model.tokenizer.decode, PROMPTS[:4]
    for extra, made in [
        ({"max_tokens": 0}, 0),
        ({"max_tokens": 1}, 1),
        ({"logit_bias": ENDING}, 1),
    ]:
        reply = await complete(http, prompt=prompts, echo=True, logprobs=1, n=2, **extra)
        assert reply["usage"]["completion_tokens"] == 8 * made
        for choice in reply["choices"]:
            ids, found = prompts[choice["index"] // 2], choice["logprobs"]
            last = [END_TOKEN] if "logit_bias" in extra else greedy(reference, ids, 1)
            whole, rows = ids + last * made, logprobs_of(reference, ids)
            expected = rows[range(len(whole) - 1), whole[1:]].tolist()
            assert found["token_logprobs"] == pytest.approx([None, *expected], abs=1e-3)
            best = [max(top.values()) for top in found["top_logprobs"][1:]]
            assert best == pytest.approx(rows.amax(1)[: len(best)].tolist(), abs=1e-3)
            assert found["tokens"] == [decode([token], special=True) for token in whole]
            assert found["text_offset"][-1] == len("".join(found["tokens"][:-1]))
            assert choice["text"].startswith(decode(ids, special=True))
            check_scores(reference, ids, choice["prompt_logprobs"], 1)
    asked = {"prompt": "Hi there", "max_tokens": 8, "echo": True, "logprobs": 2}
    [plain] = (await complete(http, prompt="Hi there"))["choices"]
    [echoed] = (await complete(http, **asked))["choices"]
    assert echoed["text"] == "Hi there" + plain["text"]
    lines = (await http.post("/v1/completions", json=asked | {"stream": True})).text.split("data: ")
    parts = [json.loads(line)["choices"][0] for line in lines[1:-1]]
    assert "".join(part["text"] for part in parts) == echoed["text"]
    for key in ("tokens", "text_offset"):
        streamed = [entry for part in parts if part["logprobs"] for entry in part["logprobs"][key]]
        assert streamed == echoed["logprobs"][key]


async def check_chat(engine, http, reference):
    async def chat(*turns, **body):
        messages = [{"role": role, "content": "Hi"} for role in turns]
        body |= {"messages": messages, "max_tokens": 3}
        return (await http.post("/v1/chat/completions", json=body)).json()

    ids = (await reply_to(engine, "Hi", prompt_logprobs=0, max_output_tokens=1)).metadata
    scores = (await chat("user", prompt_logprobs=4))["prompt_logprobs"]
    check_scores(reference, ids["prompt_token_ids"], scores, 4)
    for turns, prefix in [(["user"], ""), (["user", "assistant"], "Hi")]:
        replies = [await chat(*turns, echo=echo) for echo in (False, True)]
        plain, echoed = (reply["choices"][0]["message"]["content"] for reply in replies)
        assert echoed == prefix + plain


async def check_text_options(engine, http):
    [letter], asked = engine.model.tokenizer.encode("a"), {"prompt": "Hi"}
    repeating = {"logit_bias": {str(letter): 100}}
    special = {"logit_bias": ENDING, "ignore_eos": True, "max_tokens": 2}
    choice = {"type": "json_schema", "json_schema": {"schema": {"enum": [1, 2]}}}
    digits = {d: {"logit_bias": {str(engine.model.tokenizer.encode(d)[0]): 100}} for d in "12"}
    for options, text in [
        (repeating | {"stop": "aa"}, ""),
        (repeating | {"stop": "aa", "min_tokens": 4}, "aaa"),
        (repeating | {"stop": ["a", "aab"], "min_tokens": 4}, "aaaa"),
        (repeating | {"stop": "a", "min_tokens": 8}, "a" * 8),
        (special, ""),
        (special | {"skip_special_tokens": False}, "<|end|>" * 2),
        # The grammar's end wins over min_tokens.
        *((bias | {"response_format": choice, "min_tokens": 8}, d) for d, bias in digits.items()),
    ]:
        assert (await complete(http, **asked | options))["choices"][0]["text"] == text, options
    for options, cause in [
        ({"min_tokens": 3, "max_tokens": 2}, "min_tokens is 3"),
        ({"min_tokens": 5000}, "min_tokens is 5000"),
        ({"logit_bias": {str(VOCAB): 1}}, "token ids from 0 to 508"),
        ({"logit_bias": {"-1": 1}}, "token ids from 0 to 508"),
        ({"prompt_logprobs": 1, "stream": True}, "streamed"),
        ({"prompt_logprobs": 21}, "prompt_logprobs"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"cache_salt": ""}, "cache_salt"),
        ({"priority": 0.5}, "priority"),
    ]:
        response = await http.post("/v1/completions", json=asked | options)
        assert (response.status_code, cause in response.text) == (400, True), response.text


async def check_cache_salt(engine):
    events, hits = [], []
    engine.subscribe(events.append)
    for salt in (None, "a", "b", "a", None):
        before = (await engine.stats()).workers[0].counters["prefix_hit_tokens"]
        await reply_to(engine, raw=[9] * 40, max_output_tokens=1, cache_salt=salt)
        hits.append(
            (await wait_until_idle(engine)).workers[0].counters["prefix_hit_tokens"] - before
        )
    assert hits == [0, 0, 0, 32, 32]
    stored = [event for event in events if isinstance(event, PagesStored)]
    assert [event.cache_salt for event in stored] == [None, "a", "b"]
    assert len({key for event in stored for key in event.hashes}) == 6
