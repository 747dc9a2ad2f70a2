"""Writes a model into a Triton repository, as a streaming model and a unary one beside it."""

import re
from collections.abc import Mapping
from pathlib import Path

import msgspec
import yaml

from mstar.config.schema import RANDOM_PREFIX
from mstar.engine import EngineConfig
from mstar.graph import Model
from mstar.integrations.kserve.signature import Form, inputs_of, outputs_of
from mstar.integrations.triton.parameters import ENGINE_MODEL
from mstar.registry import find_family

CONFIG_FILE = "mstar.yaml"
UNARY_SUFFIX = "_unary"

_TYPE_NAMES = {"object": "STRING", "float32": "FP32"}
_MODEL_PY = '''"""Triton's entry point. The files one folder up say what is served."""

import os
import sys

# Triton starts Python in isolated mode, which ignores PYTHONPATH.
sys.path[:0] = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))

from mstar.integrations.triton.backend import TritonPythonModel  # noqa: E402

__all__ = ["TritonPythonModel"]
'''


def model_name(name: str) -> str:
    """Triton's names are folder names, and appear in URLs."""
    return re.sub(r"[^A-Za-z0-9._-]|\A\.", "_", name)


def model_files(name: str, config: EngineConfig, parameters: Mapping[str, str]) -> dict[Path, str]:
    """Each file's text, by its path in the repository."""
    family, unary = find_family(config.model), name + UNARY_SUFFIX
    streaming = [
        "# mstar does the batching, and places its own workers on the GPUs.",
        "instance_group { kind: KIND_MODEL }",
        "model_transaction_policy { decoupled: true }",
    ]
    relaying = [
        f"# Holds no weights: the engine of {name} answers, so load the two together.",
        "instance_group { kind: KIND_CPU count: 1 }",
    ]
    return {
        Path(name, "1", "model.py"): _MODEL_PY,
        Path(name, "config.pbtxt"): _model_config(family, streaming, parameters),
        Path(name, CONFIG_FILE): _engine_config(config),
        Path(unary, "1", "model.py"): _MODEL_PY,
        Path(unary, "config.pbtxt"): _model_config(family, relaying, {ENGINE_MODEL: name}),
    }


def write_files(repository: Path, files: Mapping[Path, str]) -> None:
    for path, text in files.items():
        (repository / path).parent.mkdir(parents=True, exist_ok=True)
        (repository / path).write_text(text)


def _engine_config(config: EngineConfig) -> str:
    defaults = msgspec.to_builtins(EngineConfig(model=""))
    chosen = {k: v for k, v in msgspec.to_builtins(config).items() if v != defaults[k]}
    if config.weights and config.weights not in ("random", "tiny"):
        source = config.weights.removeprefix(RANDOM_PREFIX)
        chosen["weights"] = config.weights.removesuffix(source) + _absolute(source)
    if config.lora_modules:
        chosen["lora_modules"] = {name: _absolute(s) for name, s in config.lora_modules.items()}
    return yaml.safe_dump(_without_nulls(chosen), sort_keys=False, default_flow_style=False)


def _absolute(source: str) -> str:
    """The server may be started from any folder."""
    return str(folder.resolve()) if (folder := Path(source).expanduser()).is_dir() else source


def _without_nulls(config: dict[str, object]) -> dict[str, object]:
    """A group's unset keys would bury those that matter."""
    if isinstance(groups := config.get("node_groups"), list):
        config["node_groups"] = [{k: v for k, v in g.items() if v is not None} for g in groups]
    return config


def _model_config(family: type[Model], policy: list[str], parameters: Mapping[str, str]) -> str:
    inputs = (_tensor("input", *item, " optional: true") for item in inputs_of(family).items())
    outputs = (_tensor("output", *item, "") for item in outputs_of(family).items())
    lines = ['backend: "python"', "max_batch_size: 0", *policy, "", *inputs, "", *outputs]
    for key, value in parameters.items():
        quoted = msgspec.json.encode(value).decode()
        lines.append(f'parameters {{ key: "{key}" value {{ string_value: {quoted} }} }}')
    return "\n".join(lines) + "\n"


def _tensor(direction: str, name: str, form: Form, extra: str) -> str:
    kind = _TYPE_NAMES.get(form.dtype, form.dtype.upper())
    return f'{direction} {{ name: "{name}" data_type: TYPE_{kind} dims: {list(form.dims)}{extra} }}'
