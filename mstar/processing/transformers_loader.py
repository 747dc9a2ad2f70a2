"""Has transformers complete a config or a processor's settings, without importing torch here.

Its config classes import torch wherever that is installed, which would cost every frontend seconds
and over 200 MB. So they run in a child process that hides torch, and the result is kept on disk for
the workers and for later starts.
"""

import contextlib
import functools
import hashlib
import json
import os
import pkgutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any


def cache_folder(environment: Mapping[str, str]) -> Path:
    return Path(environment.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "mstar")  # noqa: PTH111


def resolve(class_name: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    """What that class of transformers makes of `settings`. Raises `ValueError` if it refuses."""
    return json.loads(_cached(json.dumps([class_name, settings])))


@functools.lru_cache(64)
def _cached(query: str) -> str:
    key = hashlib.sha256(f"{version('transformers')}{query}".encode() + Path(__file__).read_bytes())
    path = cache_folder(os.environ) / "configs" / f"{key.hexdigest()}.json"
    with contextlib.suppress(OSError, ValueError):
        return json.dumps(json.loads(path.read_bytes()))
    # A child saves nothing if the class needs no torch, or if torch is loaded with it already.
    here = (
        query.startswith('["GenerationConfig"') or "transformers.configuration_utils" in sys.modules
    )
    result = _load(query) if here else _load_in_child(query)
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as unfinished:
            Path(unfinished, path.name).write_text(result)
            Path(unfinished, path.name).replace(path)
    return result


def _load_in_child(query: str) -> str:
    command = [os.environ.get("MSTAR_PYTHON", sys.executable), "-P", __file__]
    environment = os.environ | {"TRANSFORMERS_VERBOSITY": "error", "MSTAR_API_KEY": ""}
    child = subprocess.run(
        command, input=query, env=environment, capture_output=True, text=True, check=False
    )
    if child.returncode:
        cause = child.stderr.strip() or f"transformers' loader ended with {child.returncode}"
        raise ValueError(cause.splitlines()[-1])
    return child.stdout.splitlines()[-1]


def _load(query: str) -> str:
    import transformers

    class_name, settings = json.loads(query)
    try:
        if class_name == "GenerationConfig":
            return json.dumps(
                transformers.GenerationConfig.from_model_config(settings).to_diff_dict()
            )
        if class_name != "AutoConfig":
            # By its module, since transformers' top level may ask for torchvision in vain.
            loaded = pkgutil.resolve_name(f"transformers.models.{class_name}").from_dict(settings)
            return json.dumps(json.loads(loaded.to_json_string()))
        if (model_type := settings.get("model_type")) in transformers.CONFIG_MAPPING:
            settings = transformers.CONFIG_MAPPING[model_type].from_dict(settings).to_dict()
        return json.dumps(settings)
    # Its validation raises many kinds.
    except Exception as error:
        raise ValueError(" ".join(str(error).split()) or type(error).__name__) from None


if __name__ == "__main__":
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        print(_load(sys.stdin.read()))
    except ValueError as refusal:
        sys.exit(str(refusal))
