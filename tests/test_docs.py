import argparse
import os
import re
import subprocess
import sys

import pytest

from mstar.cli.main import build_parser
from mstar.config import schema
from mstar.config.vllm_flags import OTHER_FLAGS
from mstar.graph.options import CompletionOptions
from tests.conftest import ROOT
from tests.support.engines import DEVICES, engine_for, reply_to

DOCS = ROOT / "docs"


def example(page, language):
    return re.search(f"```{language}\n(.*?)```", (DOCS / page).read_text(), re.S)[1]


@pytest.mark.parametrize("device", DEVICES)
async def test_the_example_model_serves(tmp_path, monkeypatch, device):
    (tmp_path / "parrot.py").write_text(example("guides/adding-a-model.md", "python"))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    async with engine_for("parrot:Parrot", "tiny", device=device) as engine:
        reply = await reply_to(engine, "Hello", max_output_tokens=6, ignore_eos=True)
    assert (len(reply.token_ids), reply.finish_reason) == (6, "length")


def test_the_embedding_example_runs():
    command = [sys.executable, "-c", example("reference/python-api.md", "python")]
    assert b"completion_tokens=8" in subprocess.run(command, capture_output=True, check=True).stdout


def test_every_flag_key_and_option_is_documented():
    commands = build_parser()._subparsers._group_actions[0].choices.values()
    actions = [a for c in commands for a in c._actions[1:] if a.help != argparse.SUPPRESS]
    flags = {action.option_strings[-1] for action in actions if action.option_strings}
    structs = [value for value in vars(schema).values() if hasattr(value, "__struct_fields__")]
    for page, names in {
        "reference/commands.md": flags,
        "guides/coming-from-vllm.md": [f"--{name}" for name in OTHER_FLAGS],
        "reference/config.md": {name for struct in structs for name in struct.__struct_fields__},
        "reference/http-api.md": CompletionOptions.__struct_fields__,
    }.items():
        text = (DOCS / page).read_text()
        assert [name for name in names if f"`{name}`" not in text] == []


def anchors(page):
    headings = re.findall("^#+ (.+)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_between_pages_lead_somewhere():
    for page in (*ROOT.glob("*.md"), *DOCS.rglob("*.md")):
        for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            assert not anchor or anchor in anchors(target), (page, path, anchor)
