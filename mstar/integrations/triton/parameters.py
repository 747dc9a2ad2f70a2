"""The `parameters` of a config.pbtxt are the engine's flags, with underscores for dashes."""

import argparse
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import NoReturn

from msgspec import structs

from mstar.config.strict import describe_unknown
from mstar.engine import EngineConfig
from mstar.errors import ConfigError
from mstar.launch import Launch, add_engine_flags
from mstar.telemetry.logs import logs_json

# The streaming model whose engine a unary model uses.
ENGINE_MODEL = "engine_model"
STOP_SERVER = "stop_server_on_failure"
# The folder and its mstar.yaml say these.
_NOT_PARAMETERS = ("model", "config", "served_model_name")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"config.pbtxt: {message}")


def parameters_of(launch: Launch) -> dict[str, str]:
    """Those that differ from the defaults, for `arguments_from` to read."""
    transport, telemetry = launch.transport, launch.telemetry
    values = {
        "timeout": launch.timeout,
        "cache_dir": launch.cache_dir,
        "tensor_comm_protocol": transport.protocol,
        "mooncake_port": transport.mooncake_port,
        "tcp_transfer_device": transport.tcp_device,
        "socket_path_prefix": launch.socket_path_prefix,
        "enable_metrics": telemetry.metrics,
        "enable_nvtx": telemetry.nvtx,
        "log_stats": telemetry.log_stats,
        "log_stats_file": telemetry.log_stats_file,
        "log_level": logging.getLevelName(logging.getLogger("mstar").level or logging.INFO),
        "log_format": "json" if logs_json() else None,
    }
    defaults = vars(_parser().parse_args([]))
    return {name: _text(value) for name, value in values.items() if value != defaults[name]}


def arguments_from(parameters: Mapping[str, str], config: Path) -> argparse.Namespace:
    parser, words = _parser(), [f"--config={config}"]
    defaults = {k: v for k, v in vars(parser.parse_args([])).items() if k not in _NOT_PARAMETERS}
    defaults[STOP_SERVER] = False
    parser.add_argument(_flag(STOP_SERVER), action="store_true")
    for name, value in parameters.items():
        # The Python backend's own are in capitals.
        if name.isupper():
            continue
        if name not in defaults:
            raise ConfigError(f"config.pbtxt: {describe_unknown('parameter', name, defaults)}")
        if name == "lora_modules":
            words += [f"{_flag(name)}={module}" for module in value.split()]
        elif defaults[name] is not False:
            words.append(f"{_flag(name)}={value}")
        elif value.lower() not in ("true", "false"):
            raise ConfigError(f'config.pbtxt: {name} must be "true" or "false"')
        elif value.lower() == "true":
            words.append(_flag(name))
    return parser.parse_args(words)


def on_instance_device(config: EngineConfig, kind: str, device: int) -> EngineConfig:
    """KIND_MODEL leaves the placement to the config. The other kinds name the one device."""
    if kind == "MODEL":
        return config
    wanted = "cuda" if kind == "GPU" else "cpu"
    if config.device not in ("auto", wanted):
        raise ConfigError(f"a KIND_{kind} instance cannot have device: {config.device}")
    if kind != "GPU":
        return structs.replace(config, device="cpu")
    ranks = {rank for group in config.node_groups for rank in group.ranks} or {0}
    args = config.vllm_args
    if args.tensor_parallel_size or args.data_parallel_size:
        ranks = set(range((args.tensor_parallel_size or 1) * (args.data_parallel_size or 1)))
    if len({config.device_of(rank) for rank in ranks}) > 1:
        raise ConfigError("this layout takes several GPUs, so its instance must be KIND_MODEL")
    return structs.replace(config, device="cuda", rank_devices=dict.fromkeys(ranks, device))


def _parser() -> argparse.ArgumentParser:
    parser = _Parser()
    add_engine_flags(parser, takes_model=True)
    return parser


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _text(value: object) -> str:
    # The server may be started from any folder.
    return "true" if value is True else str(value.absolute() if isinstance(value, Path) else value)
