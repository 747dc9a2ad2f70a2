"""Which replies the grammars let through, and how calls are read out of them."""

import contextlib
import decimal
import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pydantic
import pytest

from mstar.api.parsers.tool_calls import CallReader
from mstar.config.strict import convert
from mstar.errors import BadRequest, RequestError
from mstar.graph import ChatOptions
from mstar.graph.grammar.reply import reply_grammar
from mstar.processing import grammar_validator
from mstar.processing.grammar_compiler import explain
from mstar.processing.tool_format import CallFormat
from tests.support.tools import BARE, MARKERS, TAGGED, TOOLS, XML, Judge, closed, read_calls, tool

ROLL = '<tool_call>\n{"name": "roll", "arguments": {"sides": 6}}\n</tool_call>'
WEATHER = (
    '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo", "unit": "C"}}\n</tool_call>'
)
BARE_ROLL = '{"name": "roll", "parameters": {"sides": 6}}'
TYPED_ROLL = '{"type": "function", "name": "roll", "parameters": {"sides": 6}}'
LOOSE = {"tools": [tool("roll", closed(sides={"const": 8}))]}
NAMED = {"tool_choice": {"type": "function", "function": {"name": "roll"}}}
REQUIRED = {"tool_choice": "required"}
ANY_OBJECT = {"response_format": {"type": "json_object"}}


@pytest.fixture(scope="module", params=[MARKERS, MARKERS[:2]], ids=["tokens", "spelt"])
def tagged(request, tmp_path_factory):
    return Judge(tmp_path_factory.mktemp("tagged"), TAGGED, request.param)


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    return Judge(tmp_path_factory.mktemp("bare"), BARE)


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (TAGGED, CallFormat("hermes", "\n", "\n")),
        (
            [{"name": "default", "template": "x"}, {"name": "tool_use", "template": BARE}],
            CallFormat("llama3"),
        ),
        (XML, CallFormat("qwen_xml", "\n", "\n")),
        (XML.replace("parameter", "argument"), None),
        ("{{ messages | tojson }}", None),
        ("{{ raise_exception('no') }}", None),
    ],
    ids=["tagged", "named", "xml", "other xml", "no tools", "raises"],
)
def test_the_template_gives_the_format_away(tmp_path, template, expected):
    assert Judge(tmp_path, template).calls == expected


@pytest.mark.parametrize(
    ("options", "good", "bad"),
    [
        (
            {},
            ["", "a < b {", ROLL, f"<think>\nHm.</think>\n\nSo: {ROLL}\n{WEATHER}", "<think>é"],
            [ROLL.replace("roll", "rock"), ROLL.replace("6", "60"), ROLL[:-12], f"{ROLL} Done."],
        ),
        ({"parallel_tool_calls": False}, ["Hi", ROLL], [f"{ROLL}\n{ROLL}"]),
        (REQUIRED, [ROLL, f"{WEATHER}\n{ROLL}"], ["", "Hi", f"Hi {ROLL}"]),
        (NAMED, [ROLL], [WEATHER, f"{ROLL}\n{ROLL}"]),
        (LOOSE, [ROLL], [ROLL.replace('{"sides": 6}', "6")]),
        (LOOSE | REQUIRED, [ROLL.replace("6", "8")], [ROLL]),
        ({"tools": [tool("roll")]} | REQUIRED, [ROLL.replace('"sides": 6', "")], [ROLL]),
        (ANY_OBJECT, [ROLL, '{"a": 1}'], ["Hi"]),
        (ANY_OBJECT | {"tool_choice": "none"}, ['{\n  "a": [1, "<"]\n}'], [ROLL, "[]", "{  }"]),
    ],
)
def test_tagged_calls(tagged, options, good, bad):
    assert [text for text in good + bad if tagged.allows(text, {"tools": TOOLS} | options)] == good


@pytest.mark.parametrize(
    ("options", "good", "bad"),
    [
        (
            {},
            ["", "Hi", '{"n": 1}', "{", BARE_ROLL, f"<|python_tag|>{BARE_ROLL}"],
            [BARE_ROLL.replace("roll", "rock"), BARE_ROLL * 2, BARE_ROLL[:-1], "<|python_tag|>Hi"],
        ),
        ({}, [TYPED_ROLL, '{"type": "dog"}'], [TYPED_ROLL.replace("6", "60"), TYPED_ROLL[:30]]),
        (REQUIRED, [BARE_ROLL, TYPED_ROLL], ["Hi"]),
    ],
)
def test_bare_calls(bare, options, good, bad):
    assert [text for text in good + bad if bare.allows(text, {"tools": TOOLS} | options)] == good


def schema(value, **rest):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": value, **rest}}}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (schema({"type": "nonsense"}, strict=False), "Invalid type: nonsense"),
        (schema({"type": "array", "uniqueItems": True}, strict=True), "uniqueItems"),
        (schema({"type": "integer", "minimum": 3, "maximum": 1}), "Unsatisfiable"),
        (schema({"$ref": "other.json"}), "other.json"),
        (schema({"$ref": "#"}), "nothing matches"),
        (schema({"type": "string", "pattern": "(?=a)"}, strict=True), "look-around"),
        (schema({"const": "a" * 140_000}), "over 128 KiB"),
        (schema(json.loads('{"items":' * 200 + "{}" + "}" * 200)), "recursion limit"),
        ({"response_format": {"type": "json_schema"}}, "go together"),
        ({"tools": [tool("f", {"uniqueItems": True}, strict=True)]}, "uniqueItems"),
        ({"tools": [tool("f", {"type": "string"})]}, "of type 'object'"),
        ({"tools": [tool('f"')]}, "name"),
        ({"tools": TOOLS * 2}, "same name"),
        ({"tools": TOOLS[:1]} | NAMED, "unknown tool 'roll'"),
        (REQUIRED, "needs 'tools'"),
        ({"tools": TOOLS} | ANY_OBJECT, "could not be told"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_followed_is_refused(bare, options, cause):
    with pytest.raises(BadRequest, match=cause):
        bare.matcher(options)


def test_a_schema_that_is_not_strict_may_have_keywords_that_are_not_enforced(bare):
    assert bare.allows("[1, 1]", schema({"type": "array", "uniqueItems": True}, strict=False))


def string(pattern):
    return {"type": "string", "pattern": pattern}


@pytest.mark.parametrize(
    ("shape", "good", "bad"),
    [
        (pydantic.TypeAdapter(decimal.Decimal).json_schema(), "-5.50", "five"),
        (string(r"^(?!\.)(?!.*\.\.)[a-z.]+@[a-z]+$"), "a.b@c", "a.b"),
        (string(r"^(?=(a|[)]))(?<!\()[(?=]?a\b$"), "=a", "b"),
        (string(r"^(a|b)\1$"), "aa", 1),
        (string(r"^[^]*$") | {"maxLength": 2}, "aa", "aaa"),
        ({"type": "object", "patternProperties": {"^(?!_)a": {"const": 1}}}, {"a": 1}, {"a": 2}),
        ({"type": "object", "patternProperties": {r"(a)\1": {}}}, {"aa": 1}, 1),
        (closed(pattern={"const": {"pattern": "(?=a)"}}), {"pattern": {"pattern": "(?=a)"}}, {}),
    ],
)
def test_a_pattern_that_is_not_strict_holds_as_far_as_it_compiles(bare, shape, good, bad):
    shape = closed(value=shape, code=string("^[A-Z]$"))
    replies = [
        json.dumps({"value": v, "code": c}) for v, c in [(good, "A"), (bad, "A"), (good, "a")]
    ]
    for options in (schema(shape), schema(shape, strict=False)):
        assert [bare.allows(reply, options) for reply in replies] == [True, False, False]
    calls = [f'{{"name": "f", "parameters": {reply}}}' for reply in replies]
    forced = {"tools": [tool("f", shape)]} | REQUIRED
    assert [bare.allows(call, forced) for call in calls] == [True, False, False]


@pytest.mark.parametrize(
    "shape",
    [
        {"type": "integer", "minimum": -5, "maximum": 2**63 - 1},
        {"type": "number", "minimum": -5, "maximum": 3.4028234663852886e38},
        {"type": "number", "minimum": 1e-9, "exclusiveMaximum": 1e20},
    ],
)
def test_the_limits_of_machine_numbers_compile(bare, shape):
    options = schema(shape, strict=True)
    assert (bare.allows("1234567", options), bare.allows("-6", options)) == (True, False)


def test_the_longest_chain_of_references_does_not_end_the_process(bare):
    links = {"$ref": "#/$defs/0", "$defs": {"125": {}}}
    for number in range(125):
        link = '{"items":' * 100 + f'{{"$ref": "#/$defs/{number + 1}"}}' + "}" * 100
        links["$defs"][str(number)] = json.loads(link)
    grammar = reply_grammar(convert(schema(links), ChatOptions, BadRequest), None, bare.tokenizer)
    # As a worker compiles it, should a fast host let it through the trial.
    error = bare.grammars.compile(grammar).result().get_error()
    assert not error or "too large" in error


def test_schemas_that_would_compile_for_minutes_are_refused_and_harm_no_other(bare):
    primes = [{"multipleOf": prime} for prime in (65521, 65519, 65497)]
    endless = [
        {"type": "integer", "allOf": primes},
        closed(n={"type": "integer", "multipleOf": 1000003}),
    ]
    with ThreadPoolExecutor(2) as pool:
        refusals = [pool.submit(bare.matcher, schema(value)) for value in endless]
        assert bare.allows("14", schema({"type": "integer", "multipleOf": 7}))
    for refusal in refusals:
        with pytest.raises(BadRequest, match="s to compile"):
            refusal.result()


def test_a_fault_that_quotes_many_line_breaks_is_explained_at_once():
    start = time.thread_time()
    assert str(explain("a" + "\n" * 60_000 + "b\n  12 | start")).endswith(": a b")
    assert time.thread_time() - start < 1


def test_a_lost_or_stuck_checker_costs_at_most_one_request(tmp_path, monkeypatch):
    grammars = Judge(tmp_path, BARE).grammars
    grammars.check('start: "a"')
    (killed := grammars._validator._sidecar.process).kill()
    killed.wait()
    grammars.check('start: "b"')
    grammars._validator._sidecar.process.send_signal(signal.SIGSTOP)
    with monkeypatch.context() as patch:
        patch.setattr(grammar_validator, "_TIMEOUT_SECONDS", 0.1)
        with pytest.raises(RequestError, match="could not be checked") as failure:
            grammars.check('start: "c"')
    assert failure.value.status == 503
    grammars.check('start: "c"')


def test_the_checker_gets_no_key_and_ends_with_its_parent():
    script = (
        "import sys; sys.executable = 'tritonserver'\n"
        "from mstar.processing.grammar_validator import GrammarValidator\n"
        "print((held := GrammarValidator('missing.json', [0])).find_error(''), flush=True); input()"
    )
    environment = os.environ | {"MSTAR_API_KEY": "secret", "MSTAR_PYTHON": sys.executable}
    with subprocess.Popen(
        [sys.executable, "-c", script],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=environment,
    ) as parent:
        assert b"cannot be constrained" in parent.stdout.readline()
        (checker,) = psutil.Process(parent.pid).children()
        assert "MSTAR_API_KEY" not in checker.environ()
        parent.kill()
    with contextlib.suppress(psutil.NoSuchProcess):
        while checker.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.01)


AWKWARD = r'{"a": "}\\", "b": {"c": "\"{ </tool_call>"}}'


@pytest.mark.parametrize(
    ("is_tagged", "text", "content", "calls", "whole"),
    [
        (True, "a <tool b \n", "a <tool b \n", [], False),
        (True, f"So: \n{ROLL}", "So:", [("roll", '{"sides": 6}')], True),
        (
            True,
            ROLL.replace('{"sides": 6}', AWKWARD) + "\n" + ROLL,
            "",
            [("roll", AWKWARD), ("roll", '{"sides": 6}')],
            True,
        ),
        (True, ROLL[:-17], "", [("roll", '{"sides":')], False),
        (False, BARE_ROLL, "", [("roll", '{"sides": 6}')], True),
        (False, TYPED_ROLL, "", [("roll", '{"sides": 6}')], True),
        (False, '{"type": "dog"}', '{"type": "dog"}', [], False),
        (False, f"Say {BARE_ROLL}", f"Say {BARE_ROLL}", [], False),
        (False, '{"n": 1} ', '{"n": 1} ', [], False),
    ],
)
def test_calls_are_read_alike_however_the_text_is_cut(is_tagged, text, content, calls, whole):
    calls_as = CallFormat("hermes", "\n", "\n") if is_tagged else CallFormat("llama3")
    for size in range(1, len(text) + 1):
        reader = CallReader(calls_as, dict.fromkeys(["rol", "roll"]))
        assert read_calls(reader, text, size) == (content, calls)
        assert reader.has_whole_calls == whole
