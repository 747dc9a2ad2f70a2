"""`make test-install`: the docs' install commands, in environments that borrow nothing.

The git URL installs the last commit, and the wheel the working tree.
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx
import pytest

from tests.conftest import ROOT
from tests.install.outside import FRONTENDS, Outside, without_the_checkout

pytestmark = pytest.mark.timeout(3600)


@pytest.fixture(scope="module", params=["wheel", "git"])
def outside(request):
    page = (ROOT / "docs/reference/commands.md").read_text()
    commands = re.search("```bash\n(.*?)```", page, re.S)[1]
    variables = without_the_checkout()
    with tempfile.TemporaryDirectory(prefix="mstar-install-") as folder:
        variables["SOURCE"] = f"git+file://{ROOT}"
        if request.param == "wheel":
            build = [sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", folder, "."]
            subprocess.run(build, cwd=ROOT, check=True)
            [variables["SOURCE"]] = map(str, Path(folder).glob("*.whl"))
        subprocess.run(["bash", "-e", "-c", commands], cwd=folder, env=variables, check=True)
        environment = Outside(Path(folder, "mstar-env"))
        environment.run("pip", "install", ROOT / "examples" / "gpt2")
        yield environment


def test_every_family_and_config_loads(outside):
    configs = {path.stem for path in (ROOT / "configs").glob("*.yaml")}
    assert outside.families_by_name().keys() > {*configs, "gpt2"}
    assert "smolvlm_split is valid" in outside.run("mstar", "check", "smolvlm_split")


@pytest.mark.parametrize("frontend", FRONTENDS)
def test_a_shipped_config_serves_real_weights(outside, frontend):
    with outside.serving("smolvlm", "--frontend", frontend) as server:
        assert "Paris" in outside.answer_to_the_printed_request(server)
        if frontend == "standalone":
            assert "<title>" in httpx.get(f"{server.url}/playground/").text


def test_the_example_serves_real_weights(outside):
    with outside.serving("gpt2") as server:
        assert "the French Republic" in outside.answer_to_the_printed_request(server)
