"""The same requests go to every frontend, and the docs' table lists each difference that shows.

To write the table again, run this file with MSTAR_WRITE_DOCS=1.
"""

import contextlib
import json
import os
import random
from typing import NamedTuple

import pytest
import tokenizers
from tritonclient.utils import InferenceServerException

from mstar.engine import Engine, parse_config
from mstar.graph import Checkpoint, write_toy_tokenizer
from mstar.registry import find_family
from tests.conftest import ROOT
from tests.integrations.features import FEATURES, REFUSED
from tests.support.dynamo import dynamo_frontend
from tests.support.http import client_of
from tests.support.triton import arrays, grpc_client, tensors, triton_server

pytestmark = pytest.mark.slow

PAGE = ROOT / "docs" / "reference" / "frontends.md"
ROUTES = {"chat": "/v1/chat/completions", "completion": "/v1/completions"}
COLUMNS = {"token": "Dynamo, token mode", "text": "Dynamo, text mode", "triton": "Triton"}
TEMPLATE = """{{ bos_token }}
{%- if messages[0].role == "assistant" %}{{ raise_exception("a user speaks first") }}{% endif %}
{%- if mood %}{{ mood }}{% endif %}{% if reasoning_effort %}{{ reasoning_effort }}{% endif %}
{%- for tool in tools or [] %}{{ tool | tojson }}{% endfor %}
{%- for turn in messages %}{{ turn.role }}: {{ turn.content or "" }}
{%- for call in turn.tool_calls or [] %}<tool_call>{"name": "{{ call.function.name }}", \
"arguments": {{ call.function.arguments | tojson }}}</tool_call>{% endfor %}<|end|>
{%- endfor %}{% if add_generation_prompt %}assistant:{% endif %}"""


class Reply(NamedTuple):
    texts: list[str]
    finish_reasons: list[str]
    prompt_tokens: int
    completion_tokens: int
    logprobs: list


def write_checkpoint(folder):
    """A tiny Llama whose tokenizer adds a BOS token."""
    checkpoint = Checkpoint(folder)
    find_family("llama").write_configs(checkpoint, tiny=True)
    write_toy_tokenizer(checkpoint, 512, ["<s>", "<|end|>"])
    tokenizer = tokenizers.Tokenizer.from_file(path := str(folder / "tokenizer.json"))
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 510)]
    )
    tokenizer.save(path)
    settings = checkpoint.read("tokenizer_config.json", dict)
    checkpoint.write(
        "tokenizer_config.json", settings | {"bos_token": "<s>", "chat_template": TEMPLATE}
    )
    # Stray bytes are not text, and each detokenizer has its own way to show them.
    stray = [n for n in range(256) if "\ufffd" in tokenizer.decode([n])]
    checkpoint.write("generation_config.json", {"suppress_tokens": stray})


def body_of(route, features, text="Once upon a time", seed=1):
    body = {"max_tokens": 12, "temperature": 1, "seed": seed}
    body |= (
        {"messages": [{"role": "user", "content": text}]} if route == "chat" else {"prompt": text}
    )
    for feature in features:
        body |= feature.fields
    if route == "chat":
        body["messages"] = [turn for f in features for turn in f.before] + body["messages"]
    return body


def from_http(response):
    """A `Reply`, or the text of a refusal."""
    if response.status_code == 400:
        return response.text
    reply = response.raise_for_status().json()
    choices, logprobs = sorted(reply["choices"], key=lambda choice: choice["index"]), []
    for entries in filter(None, (choice.get("logprobs") for choice in choices)):
        logprobs += entries.get("token_logprobs") or [e["logprob"] for e in entries["content"]]
    return Reply(
        [c["text"] if "text" in c else c["message"].get("content") or "" for c in choices],
        [choice["finish_reason"] for choice in choices],
        reply["usage"]["prompt_tokens"],
        reply["usage"]["completion_tokens"],
        logprobs,
    )


def from_triton(client, body):
    """None if Triton has no input for the request, as for a list of messages."""
    options = dict(body)
    turns, echoes = options.pop("messages", None), options.pop("echo", False)
    text = turns[0]["content"] if turns else options.pop("prompt")
    if not isinstance(text, str) or len(turns or ()) > 1 or (echoes and "logprobs" in options):
        return None
    if options.get("logprobs"):
        options["logprobs"] = options.pop("top_logprobs", options["logprobs"])
    wanted = ["finish_reason", "num_input_tokens", "num_output_tokens"]
    wanted += ["logprobs"] * ("logprobs" in options)
    inputs = {"text_input": text, "sampling_parameters": options}
    inputs |= {"apply_chat_template": bool(turns), "exclude_input_in_output": not echoes}
    inputs |= {f"return_{name}": True for name in wanted}
    try:
        outputs = arrays(client.infer("m_unary", tensors(**inputs)))
    except InferenceServerException as error:
        if error.status() != "StatusCode.INVALID_ARGUMENT":
            raise
        return error.message()
    positions = [
        position for found in outputs.get("logprobs", ()) for position in json.loads(found)
    ]
    return Reply(
        [text.decode() for text in outputs["text_output"]],
        [reason.decode() for reason in outputs["finish_reason"]],
        outputs["num_input_tokens"].item(),
        outputs["num_output_tokens"].sum(),
        [next(iter(position.values()))["logprob"] for position in positions],
    )


def verdict(expected, got, cause=""):
    if got is None:
        return "No input"
    if isinstance(expected, str):
        return "**Differs**" if isinstance(got, Reply) or cause not in got else "Same"
    if isinstance(got, str):
        return "Refused"
    is_same = got[:-1] == expected[:-1] and got.logprobs == pytest.approx(
        expected.logprobs, abs=1e-3
    )
    return "Same" if is_same else "**Differs**"


@pytest.fixture
async def ask(tmp_path):
    """Gives the standalone server's reply to a body, and that of each other column."""
    for name in ("weights", "discovery", "repository"):
        (tmp_path / name).mkdir()
    write_checkpoint(tmp_path / "weights")
    weights = f"random:{tmp_path / 'weights'}"
    async with contextlib.AsyncExitStack() as stack:
        dynamo = stack.enter_context(dynamo_frontend(tmp_path / "discovery"))
        flags = ["llama", "--weights", weights, "--dynamo-mode"]
        workers = {
            mode: stack.enter_context(dynamo.worker(mode, *flags, mode))
            for mode in ("token", "text")
        }
        engine = Engine(parse_config({"model": "llama", "weights": weights}))
        http = await stack.enter_async_context(client_of(await stack.enter_async_context(engine)))
        triton = stack.enter_context(triton_server(tmp_path / "repository"))
        triton.write("m", "llama", weights=weights)
        triton.load("m")
        client = stack.enter_context(grpc_client(triton))
        for mode, worker in workers.items():
            dynamo.wait_until_listed(mode, worker)

        def from_dynamo(mode, route, body):
            def attempt():
                response = dynamo.http.post(ROUTES[route], json=body | {"model": mode})
                # A model is listed as soon as the frontend has found one of its surfaces.
                return response.status_code not in (404, 503) and response

            return from_http(dynamo.frontend.wait_for(attempt, 30))

        async def ask(route, body):
            others = {mode: from_dynamo(mode, route, body) for mode in workers}
            others["triton"] = from_triton(client, body)
            return from_http(await http.post(ROUTES[route], json=body)), others

        yield ask


async def verdicts_by_feature(ask):
    """Per feature, route and column."""
    plain = {route: (await ask(route, body_of(route, [])))[0] for route in ROUTES}
    found = {}
    for feature, cause in [*((feature, "") for feature in FEATURES), *REFUSED]:
        for route in feature.routes:
            expected, others = await ask(route, body_of(route, [feature]))
            assert cause in expected if cause else isinstance(expected, Reply), (feature, expected)
            assert expected != plain[route], f"{feature.name} changes nothing"
            for column, got in others.items():
                found[feature.name, route, column] = verdict(expected, got, cause)
    return found


def table_of(verdicts):
    rows = [["Feature", *COLUMNS.values()], ["---"] * (1 + len(COLUMNS))]
    for feature in [*FEATURES, *(feature for feature, _ in REFUSED)]:
        rows.append([feature.name])
        for column in COLUMNS:
            own = {route: verdicts[feature.name, route, column] for route in feature.routes}
            odd = [f"{said} in a {route}" for route, said in own.items() if said != "Same"]
            rows[-1].append(
                own[feature.routes[0]] if len(set(own.values())) == 1 else ", ".join(odd)
            )
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


async def test_every_difference_between_frontends_is_in_the_table(ask):
    verdicts, page = await verdicts_by_feature(ask), PAGE.read_text()
    start = page.index("| Feature |")
    written = page[:start] + table_of(verdicts) + page[page.index("\n\n", start) + 1 :]
    if os.environ.get("MSTAR_WRITE_DOCS"):
        PAGE.write_text(written)
    assert PAGE.read_text() == written

    # The way round the loss of stop_token_ids that the page gives.
    body, ids = body_of("completion", []) | {"max_tokens": 60}, [300, 400, *range(256, 280)]
    expected, _ = await ask("completion", body | {"stop_token_ids": ids})
    assert expected.finish_reasons == ["stop"]
    assert (await ask("completion", body | {"stop": ids}))[1]["text"] == expected

    chance, equal, faults = random.Random(0), dict.fromkeys(COLUMNS, 0), []
    for seed in range(200):
        route = chance.choice(list(ROUTES))
        features = chance.sample([f for f in FEATURES if route in f.routes], chance.randint(1, 3))
        text = " ".join(chance.choices(["red", "Ünïcode", "日本語", "a\nb", "{x}", '"q"'], k=3))
        expected, others = await ask(route, body := body_of(route, features, text, seed))
        for column, got in others.items():
            said = verdict(expected, got)
            equal[column] += said == "Same" and isinstance(got, Reply)
            is_listed = any("Differs" in verdicts[f.name, route, column] for f in features)
            if "Differs" in said and not is_listed:
                faults.append((column, body, expected, got))
    assert not faults, "\n".join(map(str, faults[:9]))
    assert min(equal.values()) >= 100, equal
