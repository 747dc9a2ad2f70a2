"""Runs tests in a network namespace of their own, for code that listens on every interface."""

import functools
import inspect
import os
import subprocess
import sys
from pathlib import Path

_ROOT = Path(__file__).parents[2]
# Holds the namespace that the run was started from.
_MARK = "MSTAR_TEST_OUTER_NAMESPACE"
_LOOPBACK_UP = 'PATH="$PATH:/usr/sbin:/sbin" ip link set lo up && exec "$@"'


def is_isolated():
    """Whether this process is in a namespace that `run_isolated` made."""
    return os.environ.get(_MARK, _namespace()) != _namespace()


def run_isolated(*test_ids):
    """Run pytest on "path" or "path::test" in a new namespace. Fails unless all of it passes."""
    unshare = ["unshare", "-n" if os.geteuid() == 0 else "-rn", "sh", "-c", _LOOPBACK_UP, "sh"]
    pytest = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *test_ids]
    done = subprocess.run(
        [*unshare, *pytest],
        cwd=_ROOT,
        env=os.environ | {_MARK: _namespace(), "HF_HUB_OFFLINE": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stdout
    assert "skipped" not in done.stdout.splitlines()[-1], done.stdout


def isolated(test):
    """Decorates a test, sync or async, so that each of its cases runs through `run_isolated`.

    Put it nearest the function. Its fixtures are also set up outside, so they must not listen.
    """
    if is_isolated():
        return test

    def outside(**_):
        run_isolated(os.environ["PYTEST_CURRENT_TEST"].removesuffix(" (call)"))

    functools.update_wrapper(outside, test)
    del outside.__wrapped__
    outside.__signature__ = inspect.signature(test)
    return outside


def _namespace():
    return str(Path("/proc/self/ns/net").readlink())
