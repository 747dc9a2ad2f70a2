"""Running the examples in the docs."""

import asyncio
import re
import shlex
import subprocess
import sys

from tests.conftest import ROOT


def example(page, heading):
    """The first Python block under the heading."""
    section = (ROOT / "docs" / page).read_text().partition(f"# {heading}\n")[2]
    return re.search("```python\n(.*?)```", section, re.S)[1]


async def run_python(code, **options):
    command = [sys.executable, "-c", code]
    return await asyncio.to_thread(subprocess.check_output, command, text=True, **options)


def examples(page, language):
    return re.findall(f"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)


def example_commands(*openings):
    """The lines of the commands page that start with one of `openings`, as lists of words."""
    lines = "".join(examples("reference/commands.md", "bash")).splitlines()
    commands = [shlex.split(line, comments=True) for line in lines if line.startswith(openings)]
    assert commands, openings
    return commands
