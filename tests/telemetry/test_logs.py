"""What a process writes to stderr, and a stderr that nobody reads."""

import json
import os
import re
import subprocess
import sys

import pytest

SETUP = """
import logging, sys, warnings
from mstar.telemetry.logs import configure_logging, flush_logs
log = logging.getLogger("mstar.test")
"""
FAULT = """
try:
    int("xyz" + "zy")
except ValueError:
    log.exception("It failed")
"""


def start(script, **variables):
    env = os.environ | {"MSTAR_LOG_FORMAT": ""} | variables
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen([sys.executable, "-c", SETUP + script], env=env, text=True, **pipes)


def test_a_workers_warnings_and_tracebacks_are_json():
    script = f"configure_logging('INFO', rank=1){FAULT}warnings.warn('old')\n1 / 0"
    _, written = start(script, DYN_LOGGING_JSONL="true").communicate()
    fault, warning, crash = lines = [json.loads(line) for line in written.splitlines()]
    assert [line["worker"] for line in lines] == [1, 1, 1]
    assert (fault["message"], "xyzzy" in fault["traceback"]) == ("It failed", True)
    assert (warning["level"], "old" in warning["message"]) == ("WARNING", True)
    assert crash["traceback"].endswith("ZeroDivisionError: division by zero")


@pytest.mark.parametrize("level", ["INFO", "DEBUG"])
def test_the_servers_tracebacks_quote_input_only_for_debugging(level):
    script = f"configure_logging({level!r}, 'text'){FAULT}"
    _, written = start(script, DYN_LOGGING_JSONL="1").communicate()
    assert re.match(r"\d{4}-\d\d-\d\dT[\d:.]{12}Z ERROR It failed\nTraceback", written)
    assert ("ValueError" in written, "xyzzy" in written) == (True, level == "DEBUG")


@pytest.mark.slow
@pytest.mark.parametrize("is_read_later", [False, True])
def test_a_blocked_stderr_stalls_neither_logging_nor_the_exit(is_read_later):
    script = """configure_logging("INFO")
for _ in range(12_000):
    log.info("x" * 100)
print("done", flush=True)
if input():
    for _ in range(10):
        flush_logs()
    log.info("last")
"""
    with start(script) as process:
        assert process.stdout.readline() == "done\n"
        if is_read_later:
            written = process.communicate("more\n")[1]
            dropped = sum(map(int, re.findall(r"Dropped (\d+) log lines", written)))
            assert 0 < dropped == 12_000 - written.count("x" * 100)
            assert written.endswith(" INFO last\n")
        else:
            print(file=process.stdin, flush=True)
        assert process.wait(30) == 0
