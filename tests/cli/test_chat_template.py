"""`--chat-template`. tests/integrations/test_dynamo.py runs its whole frontend on one."""

import json
import shutil

import pytest

from mstar.errors import StartupError
from mstar.processing.tool_format import CallFormat
from tests.checkpoints.folders import edit
from tests.cli.test_check import check  # noqa: F401
from tests.cli.test_hub import launch_of
from tests.support.checkpoints import greedy
from tests.support.engines import engine_for, reply_to
from tests.support.tools import BARE, TAGGED


def test_it_is_a_file_or_the_text_itself(tmp_path):
    long = TAGGED + " " * 5000
    (tmp_path / "t.jinja").write_bytes(TAGGED.replace("\n", "\r\n").encode("utf-8-sig"))
    (tmp_path / "t.json").write_text(json.dumps({"chat_template": TAGGED}))
    for given, text in {
        tmp_path / "t.jinja": TAGGED,
        tmp_path / "t.json": TAGGED,
        long: long,
    }.items():
        assert launch_of("llama", "--chat-template", given).config.chat_template == text
    (config := tmp_path / "c.yaml").write_text(f"model: llama\nchat_template: {tmp_path}/t.jinja")
    assert launch_of("--config", config).config.chat_template == TAGGED
    assert launch_of("--config", config, "--chat-template", BARE).config.chat_template == BARE


async def test_it_makes_the_prompt_and_decides_the_tool_format(tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama[0], tmp_path / "model")
    edit(folder, "chat_template.json", chat_template=TAGGED)
    (path := tmp_path / "t.jinja").write_text("Rules. " + BARE)
    async with engine_for("llama", folder, chat_template=str(path)) as engine:
        reply = await reply_to(engine, "Hi", max_output_tokens=6)
    ids = engine.model.tokenizer.encode("Rules. user: Hi\nassistant:")
    assert (reply.usage.prompt_tokens, reply.token_ids) == (len(ids), greedy(tiny_llama[1], ids, 6))
    assert engine.model.call_format == CallFormat("llama3")


async def test_a_broken_one_stops_the_start(tiny_llama):
    with pytest.raises(StartupError, match="the given chat template is broken at line 2"):
        await engine_for("llama", tiny_llama[0], chat_template="{{ 1 }}\n{% if %}").start()


@pytest.mark.parametrize(
    ("model", "template", "cause"),
    [
        ("llama", "absent.jinja", "cannot read 'absent.jinja': No such file"),
        ("llama", "", "cannot read ''"),
        ("llama", __file__.replace("test_chat_template", "__init__"), "is not a Jinja template"),
        ("llama", "{{ messages[0].role }}", "leaves out the user's message"),
        ("llama", "{{ raise_exception('No.') }}", "fails on a plain message"),
        ("smolvlm", "{{ messages[-1].content }}", "each content is a list of parts"),
        ("smolvlm", "{{ 'Q: ' + messages[-1].content }}", "each content is a list of parts"),
        ("whisper", TAGGED, "Whisper applies no chat template"),
    ],
    ids=range(8),
)
def test_a_bad_one_exits_with_2(check, model, template, cause):  # noqa: F811
    status, _, error = check(model, "--weights", "tiny", "--chat-template", template)
    assert (status, cause in error) == (2, True), error
