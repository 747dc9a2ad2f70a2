"""The tool calls of Qwen3.5 and Mistral, vLLM's structured outputs, and reasoning before them."""

import json

import pytest

from mstar.api.parsers.tool_calls import CallReader
from mstar.errors import BadRequest
from mstar.processing.reasoning import ReasoningFormat, ReasoningParser
from mstar.protocol import Message, ToolCall
from tests.support import tools
from tests.support.tools import MARKERS, MISTRAL_TOKENS, TOOLS, Judge, closed, read_calls, tool

pytestmark = pytest.mark.slow

REQUIRED = {"tools": TOOLS, "tool_choice": "required"}
NAMED = {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "roll"}}}
THINK = ReasoningFormat("<think>", "</think>")
OPEN = ReasoningFormat("<think>", "</think>", is_open=True)


@pytest.fixture(scope="module")
def xml(tmp_path_factory):
    return Judge(tmp_path_factory.mktemp("xml"), tools.XML, MARKERS)


@pytest.fixture(scope="module")
def mistral(tmp_path_factory):
    return Judge(tmp_path_factory.mktemp("mistral"), tools.MISTRAL_ARGS, special=MISTRAL_TOKENS)


def call(name, **values):
    parameters = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in values.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def read(judge, text, offered):
    """What the client gets, which must not depend on how the text is cut."""
    schemas = {t["function"]["name"]: t["function"]["parameters"] for t in offered}
    results = [read_calls(CallReader(judge.calls, schemas), text, n) for n in (1, 2, 7, 999)]
    assert all(result == results[0] for result in results)
    content, calls = results[0]
    return content, [(name, json.loads(arguments)) for name, arguments in calls]


def allowed(judge, texts, options, reasoning=None):
    return [text for text in texts if judge.allows(text, options, reasoning)]


ROLL, WEATHER = call("roll", sides=6), call("weather", city="Oslo", unit="C")


@pytest.mark.parametrize(
    ("options", "good", "bad"),
    [
        ({"tools": TOOLS}, ["a <b", f"So:\n\n{ROLL}\n{WEATHER}"], [call("rock"), f"{ROLL} Done."]),
        ({"tools": TOOLS}, [ROLL], [call("roll", sides=60), call("roll"), call("roll", a=6)]),
        (
            REQUIRED,
            [WEATHER],
            ["Hi", WEATHER.replace("Oslo", "Bergamo"), WEATHER.replace("C", "K")],
        ),
        (NAMED, [ROLL, f"{ROLL}\n"], [WEATHER, f"{ROLL}\n{ROLL}"]),
        ({"tools": [tool("f", closed(a={"const": 1}))]}, [call("f", b="x\ny")], [call("f")[:-3]]),
        ({"tools": [tool("f")], "tool_choice": "required"}, [call("f")], [call("f", a=1)]),
    ],
)
def test_xml_calls(xml, options, good, bad):
    assert allowed(xml, good + bad, options) == good


_OPTIONAL = {"anyOf": [{"type": "string"}, {"type": "null"}]}
_CODE = 'if a < b:\n\tprint("</parameter> \\ é")\n'


@pytest.mark.parametrize(
    ("shape", "values", "bad"),
    [
        ({"type": "string"}, {"12": "12", "": "", "true": "true", _CODE: _CODE}, []),
        (
            {"type": "string", "maxLength": 9000},
            {"a\n</p\n\n<": "a\n</p\n\n<"},
            ["\n</parameter>a"],
        ),
        ({"type": "string", "minLength": 2}, {"ab": "ab"}, ["a"]),
        ({"type": "integer", "maximum": 20}, {"12": 12, "-3": -3}, ["21", "1.5", "a"]),
        ({"type": "boolean"}, {"true": True, "False": False}, ["yes"]),
        (_OPTIONAL, {"None": None, "null": None, "12": "12", '"a"': '"a"'}, []),
        ({"type": ["number", "null"]}, {"0.5": 0.5, "None": None}, ["a"]),
        ({"enum": ["1", 2, "a b"]}, {"1": "1", "2": 2, "a b": "a b"}, ["a", '"1"']),
        ({"type": "string", "format": "date"}, {'"2026-02-28"': "2026-02-28"}, ['"2026-13-01"']),
        ({"$ref": "#/$defs/unit"}, {"C": "C"}, ["K"]),
        ({"items": {"$ref": "#/$defs/unit"}, "type": "array"}, {'["C", "F"]': ["C", "F"]}, ["[1]"]),
        ({}, {"[1]": [1], "a b": "a b", "NaN": "NaN"}, []),
    ],
)
def test_an_xml_value_has_the_type_of_its_schema(xml, shape, values, bad):
    schema = closed(v=shape) | {"$defs": {"unit": {"enum": ["C", "F"]}}}
    schema["properties"]["optional"] = {"type": "integer"}
    offered = [tool("f", schema, strict=True)]
    good = [call("f", v=text) for text in values]
    assert allowed(xml, good + [call("f", v=text) for text in bad], {"tools": offered}) == good
    for text, value in values.items():
        reply = f"So:\n\n{call('f', v=text, optional=1)}\n{call('f', v=text)}"
        expected = [("f", {"v": value, "optional": 1}), ("f", {"v": value})]
        assert repr(read(xml, reply, offered)) == repr(("So:", expected))


def test_an_xml_call_that_is_cut_short_can_be_sent_back(xml):
    reader = CallReader(xml.calls, tools.PARAMETERS)
    _, [(_, arguments)] = read_calls(reader, WEATHER.partition("lo")[0], 3)
    assert (arguments, reader.has_whole_calls) == ('{"city": "Os', False)
    turn = xml.calls.for_template(Message("assistant", [], [ToolCall("a", "weather", arguments)]))
    assert call("weather", city="Os") in xml.tokenizer.render_chat([turn])


def test_what_xml_cannot_enforce_is_refused_only_in_a_strict_tool(xml):
    schema = closed(a={"type": "integer"}) | {"minProperties": 1}
    assert xml.allows(call("f", a=1), {"tools": [tool("f", schema)], "tool_choice": "required"})
    with pytest.raises(BadRequest, match="minProperties"):
        xml.matcher({"tools": [tool("f", schema, strict=True)]})


_BOTH = ("So.", [("roll", {"sides": 6}), ("weather", {"city": "[{", "unit": "C"})])


def test_mistral_calls_with_tokens_between_their_parts(mistral):
    roll = '[TOOL_CALLS]roll[ARGS]{"sides": 6}'
    weather = '[TOOL_CALLS]weather[CALL_ID]a1B2c3D4e[ARGS]{"city": "[{", "unit": "C"}'
    good, bad = ["a [b", f"So.{roll}{weather}"], [roll.replace("6", "60"), f"{roll}."]
    assert allowed(mistral, [*good, *bad, weather.replace("4e", "")], {"tools": TOOLS}) == good
    assert allowed(mistral, [roll, weather, roll * 2, "Hi"], NAMED) == [roll]
    assert read(mistral, good[1], TOOLS) == _BOTH


def test_mistral_calls_in_a_list(tmp_path):
    judge = Judge(tmp_path, tools.MISTRAL_LIST, special=MISTRAL_TOKENS)
    roll = '{"name": "roll", "arguments": {"sides": 6}, "id": "a1B2c3D4e"}'
    weather = '{"name": "weather", "arguments": {"city": "[{", "unit": "C"}}'
    one, both = f"[TOOL_CALLS] [{roll}]", f"So.[TOOL_CALLS] [{roll}, {weather}]"
    bad = [one[:-1], "[TOOL_CALLS] []", one.replace("6", "60")]
    assert allowed(judge, [one, both, "Hi", *bad], {"tools": TOOLS}) == [one, both, "Hi"]
    assert allowed(judge, [one, both, both[3:], "Hi"], NAMED) == [one]
    assert read(judge, both, TOOLS) == read(judge, both.replace("] [", "]["), TOOLS) == _BOTH


@pytest.mark.parametrize(
    ("kind", "value", "good", "bad"),
    [
        ("choice", ["a", "a b", 'é"|😀'], ["a", "a b", 'é"|😀'], ["", "b", "aa"]),
        ("regex", r"^\d+/(x|y)$", ["12/x"], ["12/", "١/x", "1/xy"]),
        ("json", closed(a={"const": 1}), ['{"a": 1}'], ["{}"]),
        ("json", '{"type": "boolean"}', ["true"], ["1"]),
        ("grammar", 'root ::= "(" root ")" | n\nn ::= [0-9]+', ["((12))", "1"], ["(1", "()"]),
        ("grammar", '?start: answer "!"\nanswer: "a" | TEXT\nTEXT: /b+/', ["a!", "bb!"], ["c!"]),
    ],
)
def test_structured_outputs(xml, kind, value, good, bad):
    for options in ({"structured_outputs": {kind: value}}, {f"guided_{kind}": value}):
        assert allowed(xml, good + bad, options) == good
    thought = [f"Hm.</think>{text}" for text in good + bad]
    assert allowed(xml, thought + good, options, OPEN) == thought[: len(good)]
    assert xml.allows(f"Hm.</think>\n\n{good[0]}", options, OPEN) == (kind == "json")


def test_white_space_in_json_can_be_chosen(xml):
    texts = ['{"a": 1}', '{"a":1}', '{\n"a": 1}', '{"a":\t1}']
    for setting, good in [
        ({}, texts[:3]),
        ({"disable_any_whitespace": True}, texts[:1]),
        ({"whitespace_pattern": r"\t"}, texts[1::2]),
    ]:
        assert allowed(xml, texts, {"structured_outputs": {"json_object": True} | setting}) == good


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"structured_outputs": {}}, "exactly one"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "exactly one"),
        ({"guided_regex": "a", "response_format": {"type": "json_object"}}, "only one of"),
        ({"guided_choice": []}, "guided_choice"),
        ({"guided_regex": "(?=a)"}, "look-around"),
        ({"guided_json": "[1"}, "not a JSON object"),
        ({"guided_json": {"uniqueItems": True}}, "uniqueItems"),
        ({"guided_grammar": "root ::= missing"}, "missing"),
        ({"guided_grammar": "what"}, "grammar"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_structured_outputs_are_refused(xml, options, cause):
    with pytest.raises(BadRequest, match=cause):
        xml.matcher(options)


def test_calls_come_after_the_reasoning(xml, mistral):
    thought = "\nUse <tool_call>, then.\n</think>\n\n"
    texts = [thought + ROLL, f"<think>{thought}{ROLL}", ROLL, thought, f"{thought}Hi"]
    assert allowed(xml, texts, REQUIRED, OPEN) == texts[:2]
    assert allowed(xml, texts, REQUIRED, THINK) == texts[1:3]
    assert allowed(xml, [*texts, "Hm."], {"tools": TOOLS}, OPEN) == texts[:2] + texts[3:]
    # These tags are special tokens, and Qwen's are spelt out by this tokenizer.
    for tags in (ReasoningFormat("[THINK]", "[/THINK]"), THINK):
        texts = [f"{tags.opening}a < b{tags.closing}{answer}" for answer in ("yes", "no")]
        choice = {"guided_choice": ["yes"]}
        assert allowed(mistral, [*texts, "yes", tags.opening], choice, tags) == [texts[0], "yes"]


@pytest.mark.parametrize(
    ("tags", "text", "reasoning", "answer"),
    [
        (THINK, "\n<think>\na\n\nb </thin\n</think>\n\n c\n", "\na\n\nb </thin\n", "\n\n c\n"),
        (THINK, "<think></think>a</think>", "", "a</think>"),
        (THINK, " <thinker> <think>a</think>", "", " <thinker> <think>a</think>"),
        (THINK, "<thi", "", "<thi"),
        (THINK, "<think>a </th", "a </th", ""),
        (OPEN, "a</think>b", "a", "b"),
        (OPEN, "a, and", "a, and", ""),
    ],
)
def test_reasoning_is_split_off_alike_however_the_text_is_cut(tags, text, reasoning, answer):
    for size in range(1, len(text) + 1):
        parser = ReasoningParser(tags)
        pieces = [parser.push(text[at : at + size]) for at in range(0, len(text), size)]
        pieces.append(parser.push("", last=True))
        assert ["".join(part) for part in zip(*pieces, strict=True)] == [reasoning, answer]
