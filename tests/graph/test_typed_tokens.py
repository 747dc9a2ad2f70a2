"""What a client types reaches each family as text, whichever control tokens it spells."""

import functools
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer

from mstar.api.openai.messages import ChatMessage, media_from_url, to_messages
from mstar.config.strict import convert
from mstar.errors import BadRequest
from mstar.graph import Checkpoint, Tokenizer
from mstar.protocol import Media, Message, ToolCall
from tests.support.checkpoints import END_TOKEN, SMOLVLM
from tests.support.models import prepared, tiny_model
from tests.support.samples import circle, encoded, recording, tone
from tests.support.tools import MARKERS, TAGGED, tool, write_tokenizer

PICTURE, SOUND = Media("image", encoded(circle(size=(64, 64)))), Media("audio", recording(tone(1)))


def spoken(prompt):
    return [token for passage in prompt.passages for token in passage.text]


def lanes(prompt):
    [passage] = prompt.passages
    return [token for _, token in passage.prefill] + passage.text


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    return functools.cache(lambda name: tiny_model(name, tmp_path_factory.mktemp(name)))


@pytest.mark.parametrize(
    ("family", "files", "outputs", "tokens_of"),
    [
        ("llama", [], None, lambda prompt: prompt.ids),
        ("smolvlm", [], None, lambda prompt: prompt.ids),
        ("smolvlm", [PICTURE], None, lambda prompt: prompt.ids),
        ("qwen3_5", [PICTURE], None, lambda prompt: prompt.ids),
        ("bagel", [PICTURE], None, lambda prompt: prompt.ids),
        ("bagel", [], ["image"], lambda prompt: prompt.ids),
        ("qwen3_omni", [PICTURE, SOUND], ["text", "audio"], lambda prompt: prompt.ids),
        ("qwen3_omni", [], ["audio"], spoken),
        ("qwen3_asr", [SOUND], None, lambda prompt: prompt.before_audio),
        ("whisper", [SOUND], None, lambda prompt: prompt.hint),
        ("orpheus", [], None, lambda prompt: prompt.passages[0].prefill),
        ("qwen3_tts", [], None, lanes),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_typed_control_tokens_are_spelt_out(model_of, family, files, outputs, tokens_of):
    model = model_of(family)
    backend = model.tokenizer.backend
    added = [token.content for token in backend.get_added_tokens_decoder().values()]
    plain = tokens_of(prepared(model, *files, "a~b", outputs=outputs))
    at = plain.index(backend.token_to_id("~"))
    for text in filter(lambda text: text.startswith("<"), added):
        # The toy tokenizers have a token for each character, and no merges.
        spelt = [backend.token_to_id(character) for character in text]
        typed = tokens_of(prepared(model, *files, f"a{text}b", outputs=outputs))
        assert typed == plain[:at] + spelt + plain[at + 1 :], text


def test_a_published_tokenizer_splits_typed_tokens_as_transformers_does():
    folder = snapshot_download(SMOLVLM, allow_patterns=["*.json", "merges.txt"])
    stock, ours = AutoTokenizer.from_pretrained(folder), Tokenizer(Checkpoint(Path(folder)))
    text = "Is SVG's <image>, or (<image>), like<end_of_utterance>  <row_1_col_1>?"
    expected = [
        *stock.encode("<|im_start|>"),
        *stock.encode(f"User: {text}", split_special_tokens=True),
        *stock.encode("<end_of_utterance>\nAssistant:"),
    ]
    assert ours.encode(ours.render_chat([Message("user", [text])], typed_parts=True)) == expected


def test_tools_and_their_calls_stay_text_and_markers_stay_tokens(tmp_path):
    tokenizer = Tokenizer(write_tokenizer(tmp_path, TAGGED, MARKERS))
    messages = [Message("assistant", ["<think>"], [ToolCall("a", "f", '{"<|end|>": "<|end|>"}')])]
    ids = tokenizer.encode(
        tokenizer.render_chat(messages, tools=[tool("f", description="<|end|>")])
    )
    assert (END_TOKEN in ids, tokenizer.decode(ids).count("<|end|>")) == (False, 3)
    assert tokenizer.markers["<think>"] in ids
    assert tokenizer.markers["<think>"] not in tokenizer.encode_text("<think>")
    assert tokenizer.encode_text("<|end|>", allowed=[END_TOKEN]) == [END_TOKEN]


@pytest.mark.parametrize(
    ("message", "seen"),
    [
        ({"role": "system", "name": "rules"}, "rules||Hi"),
        ({"role": "user", "name": "Dr. Who"}, "Dr. Who||Hi"),
        ({"name": "writer", "reasoning_content": "Hm."}, "writer|Hm.|Hi"),
        ({"reasoning": "Hm.", "reasoning_details": [{"text": "Hm."}]}, "|Hm.|Hi"),
        ({"reasoning_content": None, "tool_calls": [], "provider_specific_fields": {}}, "||Hi"),
        ({"content": None, "refusal": "No.", "annotations": [{"type": "url_citation"}]}, "||No."),
        ({"content": [{"type": "refusal", "refusal": "No."}]}, "||No."),
        ({"content": [{"type": "text", "text": "Hi", "cache_control": {"type": "x"}}]}, "||Hi"),
        ({"tool_calls": [{"id": "a", "function": {"name": "f", "arguments": {"x": 1}}}]}, "||Hi1"),
    ],
)
def test_a_history_as_frameworks_send_it_reaches_the_template(tmp_path, message, seen):
    template = (
        "{% for m in messages %}{{ m.name }}|{{ m.reasoning_content }}|{{ m.content }}"
        "{% for call in m.tool_calls %}{{ call.function.arguments.x }}{% endfor %}{% endfor %}"
    )
    turn = convert({"role": "assistant", "content": "Hi"} | message, ChatMessage, BadRequest)
    assert Tokenizer(write_tokenizer(tmp_path, template)).render_chat(to_messages([turn])) == seen


@pytest.mark.parametrize("kind", ["video/webm;codecs=vp8,opus", 'video/mp4; codecs="avc1, mp4a"'])
def test_a_browsers_data_url(kind):
    url = f"data:{kind};base64,YWJj"
    part = {"type": "input_audio", "input_audio": {"data": url}}
    [turn] = to_messages([convert({"role": "user", "content": [part]}, ChatMessage, BadRequest)])
    assert turn.parts == [media_from_url("audio", url)] == [Media("audio", b"abc")]
