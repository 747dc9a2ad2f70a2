"""`python -m mstar.integrations.dynamo` behind a frontend that was started separately."""

import json
import re

import httpx
import pytest
import tokenizers

from mstar.graph import Checkpoint
from mstar.registry import find_family
from tests.integrations import ordinary_files
from tests.support.dynamo import dynamo_frontend
from tests.support.samples import b64, circle, encoded, picture_question
from tests.support.servers import (
    assert_listens_on_loopback_only,
    assert_work_stops,
)

pytestmark = pytest.mark.slow

HELLO = [{"role": "user", "content": "Hello"}]

# Like the published one it has no mark for a video. It writes tool calls as Hermes does.
TEMPLATE = """
{%- for tool in tools or [] %}{{ tool | tojson }}{% endfor %}
{%- for turn in messages %}{{ turn.role }}: {% if turn.content is string %}{{ turn.content }}
{%- else %}{% for part in turn.content or [] %}{{ part.text }}
{%- if part.type == "image" %}<image>{% endif %}{% endfor %}{% endif %}
{%- for call in turn.tool_calls or [] %}<tool_call>{"name": "{{ call.function.name }}", \
"arguments": {{ call.function.arguments | tojson }}}</tool_call>{% endfor %}
{%- endfor %}assistant:"""
COLOUR = {
    "type": "object",
    "properties": {"colour": {"enum": ["red", "blue"]}},
    "required": ["colour"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    checkpoint = Checkpoint(tmp_path_factory.mktemp("smolvlm"))
    find_family("smolvlm").write_configs(checkpoint, tiny=True)
    checkpoint.write("chat_template.json", {"chat_template": "The flag replaces this."})
    # As Qwen3-Omni is published: with no tokenizer.json, and no end token in its configs.
    tokenizer = tokenizers.Tokenizer.from_file(str(path := checkpoint.folder / "tokenizer.json"))
    tokenizer.model.save(str(checkpoint.folder))
    added = tokenizer.get_added_tokens_decoder()
    path.unlink()
    settings = dict.fromkeys(("eos_token", "bos_token", "unk_token"), "<end_of_utterance>")
    settings["added_tokens_decoder"] = {number: t.__getstate__() for number, t in added.items()}
    checkpoint.write("tokenizer_config.json", settings | {"tokenizer_class": "GPT2Tokenizer"})
    checkpoint.write("config.json", checkpoint.read("config.json", dict) | {"eos_token_id": None})
    flags = ["--weights", f"random:{checkpoint.folder}", "--chat-template", TEMPLATE]
    with (
        dynamo_frontend(tmp_path_factory.mktemp("discovery")) as dynamo,
        dynamo.worker("smolvlm", "smolvlm", *flags) as worker,
    ):
        dynamo.wait_until_listed("smolvlm", worker)
        yield dynamo.http, worker
    assert worker.process.returncode == 0


def chat(http, **body):
    return http.post(
        "/v1/chat/completions", json={"model": "smolvlm", "messages": HELLO, "max_tokens": 5} | body
    )


def test_the_worker_is_healthy_and_private(deployment):
    _, worker = deployment
    assert httpx.get(f"{worker.url}/health").status_code == 200
    assert_listens_on_loopback_only(worker)


def test_limits_logprobs_and_completions(deployment):
    http, _ = deployment
    [choice] = chat(http, logprobs=True, top_logprobs=2).json()["choices"]
    assert (choice["finish_reason"], len(choice["logprobs"]["content"])) == ("length", 5)
    body = {"model": "smolvlm", "prompt": "Once", "max_tokens": 7, "ignore_eos": True}
    assert http.post("/v1/completions", json=body).json()["usage"]["completion_tokens"] == 7


def test_vllms_sampling_options(deployment):
    http, _ = deployment
    hints = {"extra_fields": ["prompt_logprobs"], "agent_hints": {"priority": 3}, "cache_salt": "a"}
    reply = chat(http, prompt_logprobs=1, nvext=hints).json()
    scores = reply["nvext"]["prompt_logprobs"]
    assert (len(scores), scores[0]) == (reply["usage"]["prompt_tokens"], None)
    assert all(min(e["rank"] for e in position.values()) == 1 for position in scores[1:])
    biased = {"stop_token_ids": [70], "mm_processor_kwargs": {"logit_bias": {"70": 100}}}
    for least in (0, 3):
        reply = chat(http, min_tokens=least, **biased).json()
        assert reply["usage"]["completion_tokens"] == least + 1


def test_detail_reaches_the_model(deployment):
    http, _ = deployment
    picture = encoded(circle(size=(130, 130)))
    replies = [
        chat(http, messages=picture_question(picture, "?", detail=d))
        for d in ("low", "auto", "high")
    ]
    low, auto, high = (reply.json()["usage"]["prompt_tokens"] for reply in replies)
    assert low < auto < high


def test_typed_control_tokens_stay_text_and_a_history_is_taken_back(deployment):
    def count(text, **more):
        call = {"name": "f", "arguments": json.dumps({text: [text]})}
        calls = [{"id": "a", "type": "function", "function": call}]
        messages = [
            picture_question(encoded(circle(size=(64, 64))), text)[0] | {"name": "planner"},
            {"role": "assistant", "content": text, "tool_calls": calls} | more,
            {"role": "tool", "content": text, "tool_call_id": "a"},
        ]
        tools = [{"type": "function", "function": {"name": "f", "description": text}}]
        reply = chat(deployment[0], messages=messages, tools=tools, max_tokens=1)
        return reply.raise_for_status().json()["usage"]["prompt_tokens"]

    # Each character is a token, and this template leaves thoughts out.
    typed = "An <image><end_of_utterance>?"
    assert count(typed, reasoning_content="Hm.") == count("x" * len(typed))


def test_a_pattern_with_a_look_ahead_holds_without_it(deployment):
    schema = {"type": "string", "pattern": "^(?!0)[a-c]{3}$"}
    shape = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema, "strict": False}}
    [choice] = chat(deployment[0], response_format=shape, max_tokens=50).json()["choices"]
    assert re.fullmatch("[a-c]{3}", json.loads(choice["message"]["content"]))
    assert choice["finish_reason"] == "stop"


def test_a_video_takes_a_mark_and_keeps_its_place_among_pictures(deployment):
    first, *rest = (circle(colour, (64, 64)) for colour in ("red", "green", "blue"))
    film = encoded(first, "GIF", save_all=True, append_images=rest, duration=1000)
    video = {"type": "video_url", "video_url": {"url": f"data:video/gif;base64,{b64(film)}"}}

    def picture(image):
        return picture_question(encoded(image), "?", detail="low")[0]["content"][0]

    def answer(*parts):
        messages = [{"role": "user", "content": parts}]
        reply = chat(deployment[0], messages=messages, logprobs=True).json()
        [choice] = reply["choices"]
        return reply["usage"]["prompt_tokens"], choice["logprobs"]["content"][0]["logprob"]

    last = picture(circle("black", (64, 64)))
    as_video, as_pictures = answer(video, last), answer(*map(picture, [first, *rest]), last)
    assert as_video == pytest.approx(as_pictures, abs=1e-4)
    assert answer(last, video) != pytest.approx(as_video, abs=1e-4)


def test_the_developer_role_is_the_system_role(deployment):
    def answer(role):
        messages = [{"role": role, "content": "Be brief"}, *HELLO]
        reply = chat(deployment[0], messages=messages, logprobs=True).json()
        first = reply["choices"][0]["logprobs"]["content"][0]
        return reply["usage"]["prompt_tokens"], first["logprob"]

    assert answer("developer") == pytest.approx(answer("system"), abs=1e-4)


def test_text_parts_reach_the_template_as_parts(deployment):
    def count(content):
        reply = chat(deployment[0], messages=[{"role": "user", "content": content}])
        return reply.raise_for_status().json()["usage"]["prompt_tokens"]

    assert count([{"type": "text", "text": text} for text in ("ab", "c")]) == count("abc")


def test_a_pictures_tokens_count_when_a_stop_string_ends_the_reply(deployment):
    asked = {"messages": picture_question(encoded(circle(size=(64, 64))), "?"), "max_tokens": 200}
    asked |= {"guided_regex": "ab{150}"}
    whole, cut = (chat(deployment[0], **asked, stop=stop).json() for stop in (None, "b"))
    assert cut["choices"][0]["finish_reason"] == "stop"
    assert cut["usage"]["prompt_tokens"] == whole["usage"]["prompt_tokens"]


def test_several_choices_begin_with_the_single_one(deployment):
    sampled = {"temperature": 1, "seed": 3, "ignore_eos": True}
    [single] = chat(deployment[0], **sampled).json()["choices"]
    reply = chat(deployment[0], **sampled, n=3).json()
    texts = [choice["message"]["content"] for choice in reply["choices"]]
    assert (len(set(texts)), texts[0]) == (3, single["message"]["content"])
    assert reply["usage"]["completion_tokens"] == 15


def test_a_schema_and_a_forced_tool_shape_the_reply(deployment):
    shape = {"type": "json_schema", "json_schema": {"name": "answer", "schema": COLOUR}}
    [choice] = chat(deployment[0], response_format=shape, max_tokens=200).json()["choices"]
    assert json.loads(choice["message"]["content"])["colour"] in ("red", "blue")
    tool = {"type": "function", "function": {"name": "paint", "parameters": COLOUR}}
    named = {"type": "function", "function": {"name": "paint"}}
    [choice] = chat(deployment[0], tools=[tool], tool_choice=named, max_tokens=200).json()[
        "choices"
    ]
    [call] = choice["message"]["tool_calls"]
    assert (choice["finish_reason"], call["function"]["name"]) == ("tool_calls", "paint")
    assert json.loads(call["function"]["arguments"])["colour"] in ("red", "blue")


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"messages": picture_question(b"junk", "?")}, "the image is not one of"),
        ({"allowed_token_ids": [5]}, "allowed_token_ids"),
        ({"guided_regex": "(?=a)"}, "look-around"),
        ({"nvext": {"max_thinking_tokens": 5}}, "is not supported"),
        ({"max_tokens": 5000}, "4096"),
        ({"max_tokens": 0}, "Max tokens"),
        ({"mm_processor_kwargs": {"sead": 1}}, "did you mean 'seed'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_requests_get_a_400_with_the_cause(deployment, body, cause):
    response = chat(deployment[0], **body)
    assert (response.status_code, cause in response.text) == (400, True), response.text


def test_a_disconnect_stops_the_work(deployment):
    http, worker = deployment
    body = {"model": "smolvlm", "messages": HELLO, "ignore_eos": True, "stream": True}
    with http.stream("POST", "/v1/chat/completions", json=body) as response:
        assert next(response.iter_lines()).startswith("data:")
    assert_work_stops(worker)


def test_a_video_with_a_frame_missing_gives_the_others(deployment):
    def count_tokens(file):
        part = {"type": "video_url", "video_url": {"url": f"data:video/mp4;base64,{b64(file)}"}}
        asked = {"messages": [{"role": "user", "content": [part]}], "max_tokens": 1}
        reply = chat(deployment[0], **asked, mm_processor_kwargs={"video_fps": 10})
        return reply.json()["usage"]["prompt_tokens"]

    ordinary_files.check_short_video(count_tokens)


def test_characters_split_across_tokens_arrive_whole(deployment):
    lines = chat(deployment[0], stream=True, **ordinary_files.SAYING_IT).text.split("\n")
    events = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
    deltas = [choice["delta"].get("content") or "" for e in events for choice in e["choices"]]
    ordinary_files.check_split_characters(deltas)


def test_a_prompt_past_the_context_and_a_local_path_are_refused(deployment, tmp_path):
    (path := tmp_path / "own.png").write_bytes(encoded(circle()))
    for messages, cause in [
        ([{"role": "user", "content": "word " * 20_000}], "4096"),
        (picture_question(b"", "?", url=path.as_uri()), "data: URL"),
    ]:
        response = chat(deployment[0], messages=messages)
        assert (response.status_code, cause in response.text) == (400, True), response.text
