"""The same fields give the same options, or the same refusal, through every frontend."""

import json
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from mstar.api.generate import GenerateFields
from mstar.api.openai.images import Images
from mstar.api.openai.speech import Speech
from mstar.api.openai.spoken_chat import chat_completion
from mstar.api.openai.text import TextCompletion
from mstar.engine.inputs.budget import Budget
from mstar.errors import BadRequest
from mstar.graph import Checkpoint
from mstar.graph.options import ChatOptions
from mstar.integrations.dynamo import media, text_mode
from mstar.integrations.dynamo.token_mode import handlers
from mstar.integrations.kserve.service import Inference, Service
from mstar.telemetry.scope import open_scope
from tests.toys.studio import Studio

HELLO = {"messages": [{"role": "user", "content": "Hi"}]}
SCHEMA = {"type": "json_schema", "json_schema": {"schema": {"type": "object"}}}
LIMITED, ENDLESS = {"max_output_tokens": 4}, {"ignore_eos": True}
VLLM = {"logit_bias": {"5": 1}, "priority": -2, "cache_salt": "a", "skip_special_tokens": True}


class Chatter(Studio):
    tasks = ("chat", "completions", "speech")
    options_type = ChatOptions


class Submitted(Exception):
    pass


def submit(request):
    raise Submitted(request.options)


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    model = Chatter(Checkpoint(tmp_path_factory.mktemp("toy")), None)
    members = {"upload_memory": Budget(2**20), "request_scope": partial(open_scope, None)}
    return SimpleNamespace(model=model, submit=submit, generate=submit, **members)


def token_chat(engine, name, request):
    return handlers.token_chat(engine, name, SimpleNamespace(read=list), request)


def dynamo_tokens(engine, fields):
    """Each field goes where Dynamo's frontend puts it. It has no place for the others."""
    rest = dict(fields)

    def take(*names):
        return {name: rest.pop(name, None) for name in names}

    sampling = take("n", "best_of", "temperature", "top_k", "seed", "use_beam_search")
    guides = {"regex": rest.pop("guided_regex", None)}
    if rest.get("response_format") == SCHEMA:
        guides["json"] = rest.pop("response_format")["json_schema"]["schema"]
    request = {
        "token_ids": [1],
        "sampling_options": sampling | {"guided_decoding": guides},
        "stop_conditions": take("max_tokens", "min_tokens", "ignore_eos", "stop", "stop_token_ids"),
        "output_options": take("prompt_logprobs"),
        "extra_args": {"sampling_options": take("allowed_token_ids")},
        "mm_processor_kwargs": rest,
    }
    return anext(token_chat(engine, "m", request))


def kserve(engine, fields):
    inputs = {"text_input": "Hi", "sampling_parameters": json.dumps(fields)}
    tensors = {name: np.array([given.encode()], object) for name, given in inputs.items()}
    return anext(Service(engine).answer(Inference(tensors, {})))


def passed_through(fields):
    return {"extra_args": {"media_passthrough": fields}}


TEXT = {
    "chat": lambda e, f: chat_completion(e, "m", HELLO | f).whole(),
    "completions": lambda e, f: TextCompletion(e, "m", {"prompt": "Hi"} | f).whole(),
    "dynamo text": lambda e, f: anext(text_mode.text_chat(e, "m", HELLO | f)),
    "dynamo completions": lambda e, f: anext(
        text_mode.text_completion(e, "m", {"prompt": "Hi"} | f)
    ),
    "dynamo tokens": dynamo_tokens,
    "kserve": kserve,
}
ALL = TEXT | {
    "generate": lambda e, f: submit(GenerateFields("Hi", model_kwargs=f).request(e, "m", [])),
    "speech": lambda e, f: Speech(e, "m", {"input": "Hi"} | f).whole(),
    "images": lambda e, f: Images(e, "m", {"prompt": "Hi"} | f).whole(),
    "dynamo speech": lambda e, f: anext(media.speech(e, "m", {"input": "Hi"} | passed_through(f))),
    "dynamo images": lambda e, f: anext(media.images(e, "m", {"prompt": "Hi"} | passed_through(f))),
}


@pytest.mark.parametrize(
    ("frontends", "fields", "expected"),
    [
        (ALL, {"temperature": 0.5, "seed": 3, "top_k": None}, {"temperature": 0.5, "seed": 3}),
        (ALL, {"max_tokens": 4}, LIMITED),
        (ALL, {"max_completion_tokens": 4}, LIMITED),
        (ALL, {"max_new_tokens": 4, "max_tokens": 4}, LIMITED),
        (ALL, {"max_completion_tokens": 0}, "max_completion_tokens: Expected `int` >= 1"),
        (ALL, {"max_completion_tokens": 2} | LIMITED, "and max_output_tokens disagree"),
        (ALL, {"min_tokens": 4, "max_tokens": 4}, LIMITED | {"min_tokens": 4}),
        (ALL, VLLM, VLLM),
        (ALL, {"best_of": 1, "echo": False, "suffix": "", "use_beam_search": False}, {}),
        (ALL, {"best_of": 2}, "'best_of' is not supported"),
        (ALL, {"suffix": "end"}, "'suffix' is not supported"),
        (ALL, {"allowed_token_ids": [5]}, "'allowed_token_ids' is not supported"),
        (ALL, {"temprature": 1}, "did you mean 'temperature'"),
        (TEXT, {"response_format": SCHEMA}, {"response_format": SCHEMA}),
        (TEXT, {"n": 2, "stop_token_ids": [7]}, {"stop_token_ids": [7]}),
        (TEXT, {"n": 129}, "n: Expected `int` <= 128"),
    ],
    ids=lambda value: "" if value in (ALL, TEXT) else str(value),
)
async def test_every_frontend_gives_the_same_outcome(engine, frontends, fields, expected):
    outcomes = {}
    for name, send in frontends.items():
        with pytest.raises((Submitted, BadRequest)) as raised:
            await send(engine, fields)
        [outcomes[name]] = raised.value.args
    assert outcomes == dict.fromkeys(frontends, outcome := outcomes["chat"])
    assert expected in outcome if isinstance(expected, str) else outcome == expected


async def test_dynamos_priority_is_negated(engine):
    hints = {"cache_salt": "a", "priority": 5}
    tokenized = {"token_ids": [1], "sampling_options": {}, "stop_conditions": {}, "routing": hints}
    chat = HELLO | {"nvext": {"cache_salt": "a", "agent_hints": {"priority": 5}}}
    for translate, request in [(token_chat, tokenized), (text_mode.text_chat, chat)]:
        with pytest.raises(Submitted) as raised:
            await anext(translate(engine, "m", request))
        assert raised.value.args == ({"cache_salt": "a", "priority": -5},)


async def test_min_tokens_outlasts_a_limit_that_dynamo_lowered(engine):
    """As it does for a prefill worker, and when it migrates a request."""
    with pytest.raises(Submitted, match="'max_output_tokens': 1"):
        await dynamo_tokens(engine, {"min_tokens": 4, "max_tokens": 1} | ENDLESS)
