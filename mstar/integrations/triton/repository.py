"""Writes one model of a Triton repository."""

import re
from pathlib import Path

import msgspec
import yaml

from mstar.config.strict import convert
from mstar.engine import EngineConfig, Transport
from mstar.errors import ConfigError

CONFIG_FILE = "mstar.yaml"
# Each field of `Transport`, and the parameter that sets it.
_TRANSPORT_PARAMETERS = {
    "protocol": "tensor_comm_protocol",
    "mooncake_port": "mooncake_port",
    "tcp_device": "tcp_transfer_device",
}

# Each tensor's type and length, where -1 is any. All inputs are optional.
INPUTS = {
    "text_input": ("STRING", 1),
    "image": ("STRING", -1),
    "audio": ("STRING", -1),
    "stream": ("BOOL", 1),
    "sampling_parameters": ("STRING", 1),
    "apply_chat_template": ("BOOL", 1),
    "exclude_input_in_output": ("BOOL", 1),
    "return_finish_reason": ("BOOL", 1),
    "return_num_input_tokens": ("BOOL", 1),
    "return_num_output_tokens": ("BOOL", 1),
}
OUTPUTS = {
    "text_output": ("STRING", -1),
    "finish_reason": ("STRING", -1),
    "num_input_tokens": ("UINT32", 1),
    "num_output_tokens": ("UINT32", -1),
}

_MODEL_PY = '''"""Triton's entry point. mstar.yaml, one folder up, says what is served."""

from mstar.integrations.triton.backend import TritonPythonModel

__all__ = ["TritonPythonModel"]
'''


def model_name(name: str) -> str:
    """Triton's names are folder names, and appear in URLs."""
    return re.sub("[^A-Za-z0-9._-]", "_", name)


def transport_parameters(transport: Transport) -> dict[str, str]:
    values = {key: getattr(transport, field) for field, key in _TRANSPORT_PARAMETERS.items()}
    return {key: str(value) for key, value in values.items() if value is not None}


def transport_from(parameters: dict[str, str]) -> Transport:
    given = {
        field: parameters[key] for field, key in _TRANSPORT_PARAMETERS.items() if key in parameters
    }
    return convert(given, Transport, ConfigError, from_text=True)


def write_model(folder: Path, config: EngineConfig, parameters: dict[str, str]) -> None:
    (folder / "1").mkdir(parents=True)
    (folder / "1" / "model.py").write_text(_MODEL_PY)
    defaults = msgspec.to_builtins(EngineConfig(model=""))
    chosen = {
        key: value for key, value in msgspec.to_builtins(config).items() if value != defaults[key]
    }
    (folder / CONFIG_FILE).write_text(yaml.safe_dump(chosen, sort_keys=False))
    lines = [
        'backend: "python"',
        "# mstar does the batching, and places its own workers on the GPUs.",
        "max_batch_size: 0",
        "instance_group { kind: KIND_MODEL }",
        "model_transaction_policy { decoupled: true }",
        "",
        *(_tensor("input", name, *form, " optional: true") for name, form in INPUTS.items()),
        "",
        *(_tensor("output", name, *form, "") for name, form in OUTPUTS.items()),
    ]
    for key, value in parameters.items():
        quoted = msgspec.json.encode(value).decode()
        lines.append(f'parameters {{ key: "{key}" value {{ string_value: {quoted} }} }}')
    (folder / "config.pbtxt").write_text("\n".join(lines) + "\n")


def _tensor(direction: str, name: str, kind: str, length: int, extra: str) -> str:
    return f'{direction} {{ name: "{name}" data_type: TYPE_{kind} dims: [{length}]{extra} }}'
