"""Has transformers load a config or a tokenizer, without importing torch here.

Its classes import torch wherever that is installed, which would cost every frontend seconds and
over 200 MB. So they run in a child process that hides torch. The result is kept on disk, for the
workers, llguidance, Dynamo and later starts to share.
"""

import atexit
import contextlib
import functools
import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from mstar.processes import API_KEY_VARIABLES, python_command
from mstar.processing import transformers_jobs


def cache_folder(environment: Mapping[str, str]) -> Path:
    return Path(environment.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "mstar")  # noqa: PTH111


def run_cached(job: str, arguments: Sequence[Any], key: Any, needs_torch: bool = True) -> Path:
    """The folder that one of `transformers_jobs` has filled. Raises `OSError` if the job fails.

    `key` is JSON that stands for all that the job reads.
    """
    target = _root(job) / hashlib.sha256(json.dumps([_versions(), key]).encode()).hexdigest()
    if target.is_dir():
        return target
    # A child saves nothing if the job needs no torch, or if transformers has loaded it already.
    in_child = needs_torch and "transformers.configuration_utils" not in sys.modules
    with tempfile.TemporaryDirectory(dir=target.parent) as unfinished:
        (made := Path(unfinished, "made")).mkdir()
        query = json.dumps([job, str(made), *arguments])
        if error := (_run_in_child if in_child else transformers_jobs.run)(query):
            raise OSError(error)
        # Another process may have been quicker.
        with contextlib.suppress(OSError):
            made.rename(target)
    return target


@functools.cache
def _versions() -> list[str]:
    code = Path(transformers_jobs.__file__).read_text()
    return [version("transformers"), version("tokenizers"), code]


@functools.cache
def _root(job: str) -> Path:
    root = cache_folder(os.environ) / job
    with contextlib.suppress(OSError):
        root.mkdir(parents=True, exist_ok=True)
    if not os.access(root, os.W_OK):
        root = Path(tempfile.mkdtemp(prefix=f"mstar-{job}-"))
        atexit.register(shutil.rmtree, root, ignore_errors=True)
    return root


def _run_in_child(query: str) -> str | None:
    command = python_command(transformers_jobs.__file__)
    environment = (
        os.environ | {"TRANSFORMERS_VERBOSITY": "error"} | dict.fromkeys(API_KEY_VARIABLES, "")
    )
    child = subprocess.run(
        command, input=query, env=environment, capture_output=True, text=True, check=False
    )
    lines = child.stderr.strip().splitlines() or [f"transformers ended with {child.returncode}"]
    return lines[-1] if child.returncode else None
