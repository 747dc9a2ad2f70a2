"""`make test-install`: the docs' AIPerf command, from an environment of its own."""

import json
import subprocess
import venv

import pytest

from tests.install.outside import Outside
from tests.support.servers import serving
from tests.test_docs import DOCS

pytestmark = pytest.mark.timeout(1800)


@pytest.fixture(scope="module")
def outside(tmp_path_factory):
    venv.create(prefix := tmp_path_factory.mktemp("aiperf"), with_pip=True)
    (environment := Outside(prefix)).run("pip", "install", "aiperf==0.13.*")
    return environment


@pytest.mark.parametrize("route", ["chat", "completions"])
def test_aiperf_runs_unchanged(outside, tmp_path, route):
    command = (DOCS / "guides/chat.md").read_text().partition("\naiperf ")[2].partition("```")[0]
    command = command.replace("--endpoint-type chat", f"--endpoint-type {route}")
    with serving("smolvlm", "--weights", "tiny") as server:
        command = "aiperf " + command.replace("http://127.0.0.1:8000", server.url)
        subprocess.run(["sh", "-c", command], cwd=tmp_path, env=outside.variables, check=True)
    [export] = tmp_path.rglob("profile_export_aiperf.json")
    report = json.loads(export.read_text())
    assert (report["request_count"]["avg"], report["error_summary"]) == (12, [])
    assert report["output_sequence_length"]["avg"] == 16
