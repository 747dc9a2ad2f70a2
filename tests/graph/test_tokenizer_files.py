"""A checkpoint's tokenizer and generation settings mean what they mean to transformers."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tokenizers
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer, GenerationConfig

from mstar.errors import StartupError
from mstar.graph import Checkpoint, write_toy_tokenizer
from mstar.registry import find_family
from tests.support.checkpoints import END_TOKEN, SMOLLM, greedy, write_tiny_decoder
from tests.support.engines import engine_for, reply_to
from tests.support.models import model_in, prepared
from tests.support.tools import TAGGED, TOOLS, closed

SHAPE = {"type": "json_schema", "json_schema": {"schema": closed(a={"const": 12})}}


def written(folder, family="llama"):
    find_family(family).write_configs(checkpoint := Checkpoint(folder, random=True), tiny=True)
    return checkpoint


def update(checkpoint, name, **changes):
    checkpoint.write(name, (checkpoint.read(name, dict) if checkpoint.has(name) else {}) | changes)


def add_tokens(checkpoint, tokens, special=True):
    tokenizer = tokenizers.Tokenizer.from_file(path := str(checkpoint.folder / "tokenizer.json"))
    (tokenizer.add_special_tokens if special else tokenizer.add_tokens)(tokens)
    tokenizer.save(path)


@pytest.mark.parametrize("family", ["llama", "smolvlm", "qwen3_5", "qwen3_omni", "bagel"])
def test_any_end_token_of_the_configs_or_the_tokenizer_stops(tmp_path, family):
    checkpoint = written(tmp_path, family)
    update(checkpoint, "config.json", eos_token_id=[5, 6])
    update(checkpoint, "generation_config.json", eos_token_id=7)
    update(checkpoint, "tokenizer_config.json", eos_token="<fake>")
    tokenizer = (tmp_path / "tokenizer.json").read_text()
    (tmp_path / "tokenizer.json").write_text(tokenizer.replace('"Ġa"', '"<fake>"'))
    model, own = model_in(family, tmp_path), AutoTokenizer.from_pretrained(tmp_path).eos_token_id
    assert (own, prepared(model, "Hi").sampling.stop_tokens >= {5, 6, 7, own}) == (256, True)
    assert not prepared(model, "Hi", ignore_eos=True).sampling.stop_tokens


async def test_a_reply_follows_the_generation_config_as_in_transformers(tmp_path):
    """Its tokenizer is shorter than its embedding, and names an end token that no config does."""
    model, ids = write_tiny_decoder(tmp_path, "llama"), [3, 1, 4, 1, 5]
    first, second, *_ = greedy(model, ids, 2)
    settings = {"suppress_tokens": [first], "bad_words_ids": [[second]], "max_new_tokens": 9}
    GenerationConfig(eos_token_id=END_TOKEN, **settings).save_pretrained(tmp_path)
    model.generation_config = GenerationConfig.from_pretrained(tmp_path)
    expected = greedy(model, ids, 30)
    end = next(token for token in expected[9:] if token not in expected[:9] and token > 256)
    write_toy_tokenizer(Checkpoint(tmp_path), end + 1, ["<|im_end|>"])
    async with engine_for("llama", tmp_path, dtype="float32") as engine:
        assert (await reply_to(engine, raw=ids)).token_ids == expected[:9]
        reply = await reply_to(engine, raw=ids, max_output_tokens=30)
        assert (reply.token_ids, reply.finish_reason) == (expected[: expected.index(end)], "stop")
        assert json.loads(
            (await reply_to(engine, "Hi", response_format=SHAPE, max_output_tokens=99)).text
        ) == {"a": 12}


def test_a_checkpoint_that_samples_has_transformers_defaults(tmp_path, tiny_llama):
    update(written(tmp_path), "generation_config.json", do_sample=True, top_p=0.9)
    stock, _ = tiny_llama[1]._prepare_generation_config(GenerationConfig.from_pretrained(tmp_path))
    ours = prepared(model := model_in("llama", tmp_path), "Hi").sampling
    for name in ("temperature", "top_k", "top_p", "repetition_penalty"):
        assert getattr(ours, name) == getattr(stock, name)
    assert prepared(model, "Hi", top_k=-1).sampling.top_k == 0


@pytest.mark.parametrize(
    "asked", [{"no_repeat_ngram_size": 2}, {"num_beams": 4}, {"bad_words_ids": [[1, 2]]}], ids=str
)
def test_a_setting_that_cannot_be_followed_is_named(tmp_path, asked):
    update(checkpoint := written(tmp_path), "generation_config.json", num_beams=1, typical_p=0.5)
    model_in("llama", tmp_path)
    update(checkpoint, "generation_config.json", **asked)
    with pytest.raises(StartupError, match=f"sets {next(iter(asked))}"):
        model_in("llama", tmp_path)


def test_vocab_and_merges_alone_serve_schemas_and_tools(tmp_path):
    checkpoint = written(tmp_path, "qwen2")
    (tmp_path / "tokenizer.json").unlink()
    source = Path(snapshot_download(SMOLLM, allow_patterns=["*.json", "merges.txt"]))
    for name in ("vocab.json", "merges.txt", "tokenizer_config.json"):
        shutil.copyfile(source / name, tmp_path / name)
    update(checkpoint, "config.json", vocab_size=49152, eos_token_id=2)
    checkpoint.write("chat_template.json", {"chat_template": TAGGED})
    model, stock = model_in("qwen2", tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    text = "<|im_start|>It'S  2048 cafe\u0301s.\n\n"
    assert prepared(model, raw=text).ids == stock.encode(text)
    for options, reply in [
        ({"response_format": SHAPE}, '{"a": 12}'),
        (
            {"tools": TOOLS},
            '<tool_call>\n{"name": "roll", "arguments": {"sides": 6}}\n</tool_call>',
        ),
    ]:
        matcher = model.grammars.compile(prepared(model, "Hi", **options).sampling.grammar).result()
        assert matcher.consume_tokens(stock.encode(reply))
        assert matcher.is_accepting()


@pytest.mark.parametrize("family", ["llama", "smolvlm", "qwen3_asr", "whisper", "qwen3_tts"])
def test_a_tokenizer_larger_than_the_embedding_is_refused(tmp_path, family):
    write_toy_tokenizer(written(tmp_path, family), 4000, ["<|end|>"])
    with pytest.raises(StartupError, match=r"has 400\d tokens, and the embedding only"):
        model_in(family, tmp_path)


@pytest.mark.parametrize(
    ("tokens", "special", "template"),
    [
        (["<|im_start|>"], True, "<|im_start|>{{ messages[0].content }}"),
        (["<pad>"], True, "{{ pad_token }}{{ messages[0].content }}"),
        (["aspirin"], False, TAGGED),
        ([f"<extra_{number}>" for number in range(100)], True, TAGGED),
    ],
    ids=["in the template", "named there", "a word", "many"],
)
def test_added_tokens_that_prompts_need_must_be_embedded(tmp_path, tokens, special, template):
    add_tokens(checkpoint := written(tmp_path), tokens, special)
    update(checkpoint, "tokenizer_config.json", chat_template=template, pad_token="<pad>")
    with pytest.raises(StartupError, match="with no row for"):
        model_in("llama", tmp_path)


def test_an_unused_token_past_the_embedding_is_spelt_out(tmp_path):
    add_tokens(written(tmp_path), ["<pad>"], special=False)
    model = model_in("llama", tmp_path)
    assert len(prepared(model, raw="<pad><|end|>").ids) == len("<pad>") + 1
    assert max(prepared(model, "<pad>").ids) < model.LLM.vocab_size


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("tokenizer.json", None, "has no tokenizer.json"),
        ("tokenizer.json", b'{"version": "1.0", "added_to', "cannot use .*/tokenizer.json"),
        ("tokenizer.json", b"{}", "cannot load the tokenizer"),
        ("tokenizer_config.json", b"", "cannot use .*/tokenizer_config.json"),
        ("special_tokens_map.json", b"{", "cannot use .*/special_tokens_map.json"),
        ("generation_config.json", b"{", "cannot use .*/generation_config.json"),
        ("chat_template.json", b"{}", "cannot use .*/chat_template.json"),
        ("chat_template.jinja", TAGGED[:150].encode(), "chat template .* is broken at line 1"),
        ("chat_template.jinja", b"{{ eos_token }}", "leaves out the user's message"),
        ("chat_template.jinja", b"", "leaves out the user's message"),
        ("chat_template.jinja", b"\xff\xfe", "cannot load the tokenizer.*decode"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, name, content, cause):
    written(tmp_path)
    (tmp_path / name).unlink() if content is None else (tmp_path / name).write_bytes(content)
    with pytest.raises(StartupError, match=cause):
        model_in("llama", tmp_path)


@pytest.mark.slow
def test_serving_a_corrupt_tokenizer_exits_2_with_no_traceback(tmp_path):
    update(written(tmp_path), "tokenizer.json", model={"type": "BPE", "vocab": 5})
    command = [sys.executable, "-m", "mstar.cli", "serve", "llama", "--host", "127.0.0.1"]
    command += ["--port", "0", "--weights", f"random:{tmp_path}"]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=200, check=False)
    assert (ended.returncode, "Traceback" in ended.stderr) == (2, False), ended.stderr
    assert "cannot load the tokenizer" in ended.stderr


@pytest.mark.slow
def test_loading_needs_neither_torch_nor_a_cache_folder(tmp_path):
    size = written(tmp_path).read("config.json", dict)["vocab_size"]
    script = (
        "import sys, pathlib; from mstar.graph import Checkpoint, Tokenizer\n"
        "tokenizer = Tokenizer(Checkpoint(pathlib.Path(sys.argv[1])))\n"
        "print(tokenizer.render_chat([]), tokenizer.encode('<|end|>'), 'torch' in sys.modules)"
    )
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path / "config.json")}
    printed = subprocess.check_output([sys.executable, "-c", script, tmp_path], env=environment)
    assert printed.decode() == f"assistant: [{size - 1}] False\n"
