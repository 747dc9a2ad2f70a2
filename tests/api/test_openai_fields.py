"""Every field of the `openai` package's request types is honoured, inert, a hint or refused.

Each is sent alone, and its class is what then happens. A field that a new release of the package
adds is an unknown one, which fails here until it is given a class.
"""

import fnmatch
import re
import typing
from collections import abc
from types import SimpleNamespace

import pytest
from openai import types
from openai.types import audio, chat, realtime, responses
from typing_extensions import is_typeddict

from mstar.api.hints import IGNORED_HINTS
from mstar.api.openai.images import Images
from mstar.api.openai.speech import Speech
from mstar.api.openai.spoken_chat import chat_completion
from mstar.api.openai.text import TextCompletion
from mstar.api.openai.transcription import Transcription
from mstar.api.realtime.settings import Settings
from mstar.api.responses.response import ModelResponse
from mstar.config.strict import convert, describe_unknown
from mstar.errors import BadRequest
from mstar.graph import ChatOptions, Checkpoint
from mstar.protocol import Media
from tests.toys.studio import Studio

# Any other field must change what the engine is asked, or how the reply is written.
CLASSES = {
    "inert": """
        *.user *.safety_identifier *.metadata *.service_tier *.store *.prediction* *.prompt_cache_*
        *.storage_routing* *.access_programs* *.include_obfuscation generations.moderation
        edits.moderation responses.max_tool_calls responses.input*.phase responses.input*.status
        responses.input*.id responses.input*.async responses.input*.namespace
        responses.input*.caller responses.input*:output_text.logprobs *.encrypted_content
        *:function_call_output.name *:input_audio.format responses.tools:function.async
        *.allowed_callers *.defer_loading *.output_schema
        realtime*.parallel_tool_calls realtime*.tracing realtime*.tool_choice
        realtime*:semantic_vad.*_response
    """,
    "hint": """
        *.verbosity *.truncation speech.instructions *.chunking_strategy *.noise_reduction
        listening*.delay *.idle_timeout_ms
        realtime*.reasoning.effort responses.reasoning.*summary
        responses.reasoning.context responses.reasoning.mode responses.reasoning.experimental.*
    """,
    "refused": """
        *:custom *:file *:input_file *.file_id chat.moderation responses.moderation
        chat.messages:function chat*.function_call chat.functions chat.messages:assistant.audio
        chat.web_search_options.* completions.best_of completions.suffix *.known_speaker_*
        responses.background* responses.context_management responses.conversation responses.image.*
        responses.previous_response_id responses.prompt *:input_video_reference
        generations.stream edits.stream *.background *.complexity *.frame_* *.partial_images
        *.quality *.style *.svg* generations.response_format edits.response_format edits.mask
        edits.markup edits.input_fidelity edits.encrypted_edit_state edits.previous_request_id
        realtime*.transcription* realtime*.include realtime*.prompt realtime*.tools
        realtime*.eagerness listening*:semantic_vad
    """,
}
# The other variants are the calls and the tools that only OpenAI's servers run.
RESPONSE_VARIANTS = (
    *("user", "assistant", "function_call", "function_call_output", "reasoning"),
    *("function", "allowed_tools"),
)
URL = "data:image/png;base64,AAAA"
FUNCTION = {"name": "a", "arguments": "{}"}
# For fields whose type does not tell which values are valid.
SAMPLES = {
    "url": URL,
    "image_url": URL,
    "audio_url": URL,
    "data": "AAAA",
    "size": "8x8",
    "logit_bias": {"1": 1},
    "output_format": "webp",
    "modalities": ["text", "audio"],
    "stream": True,
    "truncation": "auto",
    "function_call": FUNCTION,
    "chunking_strategy": {"type": "server_vad"},
    "images": [{"image_url": URL}],
}
# Per variant, fields that its type leaves optional, and without which it means nothing.
NEEDED = {
    "input_image": {"image_url": URL},
    "function_call_output": {"call_id": "a"},
    "audio/pcm": {"rate": 16_000},
    "reasoning_text": {"text": "b"},
}


class EveryOption(ChatOptions, kw_only=True):
    voice: str | None = None
    language: str | None = None
    timestamps: tuple[str, ...] = ()
    speed: float = 1
    task: str = "translate"
    width: int = 0
    height: int = 0


class Everything(Studio):
    tasks = ("chat", "completions", "speech", "transcription", "translation")
    client_streams = ("audio_in",)
    options_type = EveryOption


def members(kind):
    """Without the wrappers that only say whether a value may be left out."""
    origin = typing.get_origin(kind)
    if origin in (None, typing.Literal, dict, list) or issubclass_of(origin, abc.Iterable):
        return [] if kind is type(None) else [kind]
    inner = typing.get_args(kind)[: 1 if origin is typing.Annotated else None]
    return [member for argument in inner for member in members(argument)]


def issubclass_of(origin, base):
    return isinstance(origin, type) and issubclass(origin, base)


def item_of(kind):
    origin = typing.get_origin(kind)
    return typing.get_args(kind)[0] if origin not in (None, dict, typing.Literal) else None


def fields_of(kind):
    """Each one's type, and whether a request needs it."""
    hints = typing.get_type_hints(kind, include_extras=True)
    return {n: (t, n in ("type", "role") or "Required[" in str(t)[:30]) for n, t in hints.items()}


def sample(kind, name=""):
    """The least valid value, and one that is unlikely to be the default."""
    kind = members(kind)[0]
    if is_typeddict(kind):
        least = {n: sample(t, n) for n, (t, required) in fields_of(kind).items() if required}
        schema = {"schema": {}} if name == "json_schema" else {}
        return least | NEEDED.get(least.get("type"), schema)
    if name in SAMPLES:
        return SAMPLES[name]
    if typing.get_origin(kind) is typing.Literal:
        values = typing.get_args(kind)
        values = [value for value in values if "logprobs" in str(value)] or values
        return next((v for v in values if v not in ("auto", "json", "mp3", "wav")), values[0])
    if item := item_of(kind):
        return [sample(item)]
    return {str: "a", int: 2, float: 0.75, bool: True}.get(kind, {"a": "b"})


def cases(kind, path):
    """The path of each optional field and each variant, a value without it, and one with it."""
    for member in () if path.endswith(".annotations") else members(kind):
        if item := item_of(member):
            for at, without, given in cases(item, path):
                yield at, None if without is None else [without], [given]
        elif is_typeddict(member):
            least, here = sample(member, path.rpartition(".")[2]), path
            tag = least.get("type", "message")
            if tag := least.get("role") if tag == "message" else tag:
                here = f"{path}:{tag}"
                yield here + ".file_id" * ("file_id" in least), None, least
            for name, (own, _) in () if "file_id" in least else fields_of(member).items():
                if name not in least and (value := sample(own, name)):
                    yield f"{here}.{name}", least, least | {name: value}
                for at, without, given in cases(own, f"{here}.{name}"):
                    baseline = None if without is None else least | {name: without}
                    yield at, baseline, least | {name: given}


def with_its_tool(body, tool):
    if not isinstance(choice := body.get("tool_choice"), dict):
        return body
    if choice["type"] == "allowed_tools":
        choice.get("allowed_tools", choice)["tools"] = [tool]
    return body | {"tools": [tool]}


def after_a_call(body):
    called = {"role": "assistant", "tool_calls": [{"id": "a", "function": FUNCTION}]}
    speaks = {"modalities": ["text", "audio"]} if "audio" in body else {}
    body = with_its_tool(body, {"type": "function", "function": {"name": "a"}}) | speaks
    return {"logprobs": "top_logprobs" in body} | body | {"messages": [called, *body["messages"]]}


def after_an_item(body):
    given, body = body.get("input", "Hi"), with_its_tool(body, {"type": "function", "name": "a"})
    called = {"type": "function_call", "call_id": "a", **FUNCTION}
    return body | {"input": [called, *given] if isinstance(given, list) else given}


def recording(engine, body, kind):
    shape = {"response_format": "verbose_json"} if "timestamp_granularities" in body else {}
    fields = {name: value for name, value in body.items() if name != "file"}
    return Transcription(engine, "m", Media("audio", b""), shape | fields, kind)


def edit(engine, body):
    fields = {"output_format": "jpeg"} | body
    if "images" in body:
        return Images.edit_by_urls(engine, "m", fields)
    return Images(engine, "m", fields, [Media("image", b"")] if fields.pop("image", None) else [])


ROUTES = {
    "chat": (
        chat.completion_create_params.CompletionCreateParamsNonStreaming,
        lambda e, body: chat_completion(e, "m", after_a_call(body)),
    ),
    "completions": (
        types.completion_create_params.CompletionCreateParamsNonStreaming,
        lambda e, body: TextCompletion(e, "m", body),
    ),
    "responses": (
        responses.response_create_params.ResponseCreateParamsNonStreaming,
        lambda e, body: ModelResponse(e, "m", after_an_item(body)),
    ),
    "speech": (audio.SpeechCreateParams, lambda e, body: Speech(e, "m", body)),
    "transcriptions": (
        audio.transcription_create_params.TranscriptionCreateParamsNonStreaming,
        lambda e, body: recording(e, body, "transcription"),
    ),
    "translations": (audio.TranslationCreateParams, lambda e, b: recording(e, b, "translation")),
    "generations": (types.image_generate_params.ImageGenerateParamsNonStreaming, edit),
    "edits": (types.image_edit_params.ImageEditParamsNonStreaming, edit),
    "realtime": (realtime.RealtimeSessionCreateRequestParam, lambda e, b: Settings(e.model, b)),
    "listening": (
        realtime.RealtimeTranscriptionSessionCreateRequestParam,
        lambda e, body: Settings(e.model, body),
    ),
}


def effect_of(task):
    """All that the task has worked out, without what it only repeats to its client."""
    state = dict(vars(task))
    if isinstance(task, ModelResponse):
        return effect_of(task._chat), task.stream
    if isinstance(task, Settings):
        IGNORED_HINTS.get().update(state.pop("ignored_hints"))
        state |= {"_given": None, "_session": task.transcription_fields()}
    if isinstance(task, Images):
        state["_body"] = task._body.n, task._body.output_format, task._body.output_compression
    for request in state.get("_requests") or filter(None, [state.get("_request")]):
        convert(request.options, EveryOption, BadRequest)
    state.pop("_header", None)
    return re.sub("[0-9a-f]{32}", "", repr(state))


def observe(send, without, given):
    IGNORED_HINTS.set(ignored := set())
    try:
        effect = effect_of(send(given))
    except BadRequest as error:
        return f"unknown: {error}" if re.search("unknown (key|field)", str(error)) else "refused"
    if ignored:
        return "hint"
    try:
        return "inert" if without is not None and effect == effect_of(send(without)) else "honoured"
    except BadRequest:
        return "honoured"


def class_of(path):
    variant = re.fullmatch(r"responses.(?:input|tools|tool_choice):(\w+)", path)
    if variant and variant[1] not in RESPONSE_VARIANTS:
        return "refused"
    for name, patterns in CLASSES.items():
        if any(fnmatch.fnmatchcase(path, pattern) for pattern in patterns.split()):
            return name
    return "honoured"


@pytest.mark.parametrize("route", ROUTES)
def test_each_field_has_its_class(tmp_path, route):
    model = Everything(Checkpoint(tmp_path), None)
    model.voices = type(model.voices)(["a", "b"], "b")
    config = SimpleNamespace(allow_runtime_lora=False)
    engine = SimpleNamespace(model=model, config=config, adapters={"a": ""}, metrics=None)
    (kind, send), settled, wrong, count = ROUTES[route], (), {}, 0
    for path, without, given in cases(kind, route):
        if path.startswith(settled):
            continue
        count, expected = count + 1, class_of(path)
        found = observe(lambda body: send(engine, body), without, given)
        if found != "honoured":
            settled += (f"{path}.", f"{path}:")
        if found != expected:
            wrong[path] = found
    assert wrong == {}
    assert count >= 3


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("temprature", "temperature"),
        ("topk", "top_k"),
        ("maxTokens", "max_tokens"),
        ("guided_choice", None),
        ("top_a", None),
        ("min_tokens", None),
        ("length_penalty", None),
    ],
)
def test_only_a_slip_gets_a_suggestion(name, meant):
    known = ("temperature", "top_k", "max_tokens", "tool_choice", "presence_penalty")
    suggested = re.findall(r"did you mean '(\w+)'", describe_unknown("field", name, known))
    assert suggested == ([meant] if meant else [])
