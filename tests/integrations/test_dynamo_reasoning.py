"""Dynamo's frontend splits reasoning, answers and calls as the standalone server does."""

import json

import pytest

from tests.support import tools
from tests.support.checkpoints import VOCAB
from tests.support.dynamo import dynamo_frontend
from tests.support.scripted import ANSWER, PAINT, PAINTED, REASONING, write_scripted

pytestmark = pytest.mark.slow

HELLO = [{"role": "user", "content": "Hello"}]
OPENS = {"chat_template_kwargs": {"opens": True}}
# The frontend does not constrain an optional call, so this has the model write one.
XML_CALL = (
    "<function=paint>\n<parameter=colour>\nred\n</parameter>\n<parameter=coats>\n2\n</parameter>\n"
    "<parameter=wet>\ntrue\n</parameter>\n</function>"
)
# The id of [TOOL_CALLS], which is two before that of [ARGS].
_FIRST = VOCAB - len(tools.MISTRAL_TOKENS + tools.MARKERS) - 2
CALLS = {
    "qwen": f"<tool_call> {json.dumps(XML_CALL)} </tool_call>",
    "mistral": f'(<[{_FIRST}]> "paint" <[{_FIRST + 2}]> {json.dumps(json.dumps(PAINTED))})~2',
}


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    template, tags = tools.MISTRAL_ARGS + "{# [THINK] #}", ("[THINK]", "[/THINK]")
    qwen = write_scripted(tmp_path_factory.mktemp("qwen"))
    mistral = write_scripted(tmp_path_factory.mktemp("mistral"), template, tags)
    with (
        dynamo_frontend(tmp_path_factory.mktemp("discovery")) as dynamo,
        dynamo.worker("qwen", "llama", "--weights", qwen) as first,
        dynamo.worker("mistral", "llama", "--weights", mistral) as second,
    ):
        dynamo.wait_until_listed("qwen", first)
        dynamo.wait_until_listed("mistral", second)

        def post(model, **fields):
            body = {"model": model, "messages": HELLO, "max_tokens": 400} | fields
            response = dynamo.http.post("/v1/chat/completions", json=body)
            assert response.status_code == 200, response.text
            return response.json()

        yield post


def summary(reply):
    message = reply["choices"][0]["message"]
    functions = [call["function"] for call in message.get("tool_calls") or ()]
    calls = [(function["name"], json.loads(function["arguments"])) for function in functions]
    return message.get("reasoning_content"), message["content"] or None, calls


@pytest.mark.parametrize(
    ("fields", "expected", "count"),
    [
        ({}, (REASONING, ANSWER, []), 4),
        (OPENS, (REASONING, ANSWER, []), 4),
        (OPENS | {"max_tokens": 2}, ("Hm", None, []), 2),
        ({"reasoning_effort": "none"}, (None, ANSWER, []), 0),
        ({"chat_template_kwargs": {"enable_thinking": False}}, (None, ANSWER, []), 0),
        ({"guided_choice": ["yes"]}, (REASONING, "yes", []), 4),
        (OPENS | {"guided_regex": "y{2}"}, (REASONING, "yy", []), 4),
    ],
)
def test_reasoning_comes_apart_from_the_answer(chat, fields, expected, count):
    reply = chat("qwen", **fields)
    details = reply["usage"]["completion_tokens_details"]
    assert (summary(reply), details["reasoning_tokens"]) == (expected, count)


def test_reasoning_is_switched_off_for_a_template_without_a_switch(chat):
    replies = [chat("mistral", reasoning_effort=effort, max_tokens=2) for effort in ("low", "none")]
    assert [summary(reply)[0] for reply in replies] == ["H", None]


def test_keywords_reach_the_template_as_text(chat):
    plain, typed = (
        chat("qwen", chat_template_kwargs={"preface": text})["usage"]["prompt_tokens"]
        for text in ("", "<|end|>")
    )
    assert typed == plain + len("<|end|>")


@pytest.mark.parametrize(("model", "count"), [("qwen", 1), ("mistral", 2)])
def test_calls_follow_the_reasoning_and_can_be_sent_back(chat, model, count):
    named = {"type": "function", "function": {"name": "paint"}}
    forced = chat(model, tools=PAINT, tool_choice=named)
    assert forced["usage"]["completion_tokens_details"]["reasoning_tokens"] == 4
    assert summary(forced) == (REASONING, None, [("paint", PAINTED)])
    reply = chat(model, tools=PAINT, logprobs=True, guided_grammar=f"start: {CALLS[model]}")
    assert summary(reply) == (REASONING, None, [("paint", PAINTED)] * count)
    message = forced["choices"][0]["message"]
    result = {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "Done"}
    after = chat(model, messages=[*HELLO, message, result], tools=PAINT)
    assert summary(after) == (REASONING, ANSWER, [])
