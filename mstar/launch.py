"""What every way of starting mstar shares: the engine's flags, signals and exit codes."""

import argparse
import asyncio
import logging
import os
import re
import resource
import signal
import socket
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import uvloop

from mstar.config.lora_flags import add_lora_flags, apply_lora_flags
from mstar.config.schema import RANDOM_PREFIX, locating_faults
from mstar.config.strict import describe_unknown
from mstar.config.vllm_flags import add_vllm_flags, apply_vllm_flags
from mstar.engine import Engine, EngineConfig, Telemetry, load_config
from mstar.engine.adapter_base import DEFAULT_ADAPTER, find_base, holds_adapter
from mstar.engine.download import check_revision, fetch
from mstar.errors import ConfigError, StartupError
from mstar.heap import keep_freed_memory
from mstar.processing.chat_template import read_template
from mstar.registry import (
    DEFAULT_LAYOUTS,
    FALLBACK,
    families,
    family_of_config,
    family_with_default,
    find_family,
)
from mstar.telemetry.logs import FORMATS, announce
from mstar.transport.settings import DEFAULT_PORT, PROTOCOLS, Role, Transport

DRAIN_SECONDS = 30
_DESCRIPTORS = 65536
_PACKAGE = Path(__file__).parent


@dataclass(frozen=True)
class Launch:
    config: EngineConfig
    name: str
    timeout: float
    cache_dir: Path | None
    transport: Transport
    telemetry: Telemetry = field(default_factory=Telemetry)
    socket_path_prefix: Path | None = None

    def engine(self, role: Role | None = None) -> Engine:
        return Engine(
            self.config,
            timeout=self.timeout,
            cache_dir=self.cache_dir,
            transport=self.transport,
            telemetry=replace(self.telemetry, served_model_name=self.name),
            socket_path_prefix=self.socket_path_prefix,
            role=role,
        )


def positive(text: str) -> float:
    if not 0 < float(text) < float("inf"):
        raise argparse.ArgumentTypeError("must be a positive number")
    return float(text)


def _gpu_list(text: str) -> str:
    gpus = [gpu.strip() for gpu in text.split(",")]
    if len(set(gpus)) < len(gpus) or not all(re.fullmatch(r"\d+|(GPU|MIG)-\S+", g) for g in gpus):
        raise argparse.ArgumentTypeError("must list different GPUs, as in 0 or 0,1,2")
    return ",".join(gpus)


def add_model_flags(parser: argparse.ArgumentParser, *, needs_config: bool = False) -> None:
    """Those that `resolve_config` reads, besides the model's name."""
    flag = parser.add_argument
    flag("--config", type=Path, required=needs_config, help="a YAML config")
    flag("--weights", help="a Hugging Face id, a folder, 'random' (published sizes) or 'tiny'")
    flag("--revision", help="a branch, tag or commit of the Hugging Face id (default: main)")
    flag("--chat-template", help="a Jinja file, or its text, in place of the checkpoint's")
    flag("--trust-remote-code", action="store_true", help="let the checkpoint's Python files run")
    flag(
        "--download-dir",
        "--cache-dir",
        dest="cache_dir",
        type=Path,
        help="where downloads are kept",
    )
    # vLLM's images and charts name the model this way.
    flag("--model", dest="model_flag", default=argparse.SUPPRESS, help=argparse.SUPPRESS)
    add_lora_flags(parser)
    add_vllm_flags(parser)


def add_engine_flags(parser: argparse.ArgumentParser, *, takes_model: bool) -> None:
    flag = parser.add_argument
    if takes_model:
        flag("model", nargs="?", help="a family, a shipped config, a Hugging Face id or a folder")
    else:
        parser.set_defaults(model=None)
    add_model_flags(parser, needs_config=not takes_model)
    flag("--served-model-name", help="what clients call the model")
    flag("--timeout", type=positive, default=600.0, help="seconds per request (default: 600)")
    flag(
        "--tensor-comm-protocol",
        type=str.upper,
        choices=PROTOCOLS,
        # Only mstar-serve takes no model.
        default="SHM" if takes_model else "RDMA",
        help="how large tensors pass between workers (default: %(default)s)",
    )
    flag("--mooncake-port", type=int, help=f"Mooncake's lowest port (default: {DEFAULT_PORT})")
    flag("--tcp-transfer-device", help="the interface that TCP transfers use (default: loopback)")
    flag(
        "--gpus", type=_gpu_list, help="the GPUs to use, as in 0,1 (default: all that are visible)"
    )
    flag(
        "-O",
        "--compile-level",
        type=int,
        choices=(0, 1, 2),
        help="0 starts soonest, and 2 pads steps least (default: MSTAR_COMPILE_LEVEL, else 1)",
    )
    flag("--socket-path-prefix", type=Path, help="the folder in which the workers' sockets go")
    flag("--enable-metrics", action="store_true", help="export Prometheus metrics")
    flag("--enable-nvtx", action="store_true", help="mark each step for Nsight Systems")
    flag("--log-stats", action="store_true", help="print each request's profile")
    flag("--log-stats-file", type=Path, help="append the profiles to this file instead")
    levels = ("DEBUG", "INFO", "WARNING", "ERROR")
    flag("--log-level", type=str.upper, choices=levels, default="INFO")
    flag("--log-format", choices=FORMATS, help="default: text, or json with DYN_LOGGING_JSONL=1")


def shipped_configs() -> dict[str, Path]:
    # A wheel holds them inside the package, a checkout beside it.
    folder = (
        _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
    )
    return {path.stem: path for path in folder.glob("*.yaml")}


def resolve_config(arguments: argparse.Namespace) -> tuple[EngineConfig, str]:
    """The config, and the model's name.

    `--config` replaces a named model's default layout, and the other flags the config's keys.
    """
    model = vars(arguments).get("model_flag", arguments.model)
    if arguments.model not in (None, model):
        raise ConfigError(f"the model is named twice, as {arguments.model!r} and as {model!r}")
    weights, shipped = arguments.weights, shipped_configs()
    given = load_config(arguments.config) if arguments.config else None
    is_checkpoint = False
    if model is None:
        default = None
    elif (layout := DEFAULT_LAYOUTS.get(model, model)) in shipped:
        default = load_config(shipped[layout])
    elif model in families():
        default = EngineConfig(model=model)
    elif is_checkpoint := "/" in model or Path(model).is_dir():
        revision = arguments.revision or _configured_revision(given, model)
        default, weights = _from_checkpoint(model, weights, arguments.cache_dir, revision)
        model = Path(model).resolve().name if Path(model).is_dir() else model
    else:
        raise ConfigError(describe_unknown("model", model, {*shipped, *families()}))
    if not (config := given or default):
        raise ConfigError(f"name a model ({', '.join(sorted(families()))}) or give --config")
    if default and not _fits(default.model, config.model, is_checkpoint):
        raise ConfigError(f"{arguments.config} is for {config.model!r}, not {default.model!r}")
    config.revision = arguments.revision or _configured_revision(config, weights)
    config.weights = weights or config.weights or (default.weights if default else None)
    config.trust_remote_code |= arguments.trust_remote_code
    config.lora_modules = (default.lora_modules if default else {}) | config.lora_modules
    apply_lora_flags(arguments, config)
    apply_vllm_flags(arguments, config)
    if config.weights:
        check_revision(config.weights, config.revision)
    # The file is read once, here: it may be a pipe, and Triton may start in another folder.
    if arguments.chat_template is not None:
        config.chat_template = read_template(arguments.chat_template)
    elif config.chat_template is not None:
        with locating_faults(config):
            config.chat_template = read_template(config.chat_template)
    return config, model or config.model


def _fits(family: str, configured: str, is_checkpoint: bool) -> bool:
    """A config for Qwen3-VL also takes a checkpoint of its subclass with experts."""
    if family == configured or not is_checkpoint:
        return family == configured
    kind = find_family(family)
    is_variant = kind.__base__ is find_family(configured) and "declare" not in vars(kind)
    return is_variant or configured == FALLBACK


def _configured_revision(config: EngineConfig | None, weights: str | None) -> str | None:
    """A config that names its weights has no say in the revision of those that replace them."""
    sources = {w.removeprefix(RANDOM_PREFIX) for w in (weights, config and config.weights) if w}
    return config.revision if config and len(sources) < 2 else None


def resolve_launch(arguments: argparse.Namespace) -> Launch:
    transport = Transport(
        arguments.tensor_comm_protocol, arguments.mooncake_port, arguments.tcp_transfer_device
    )
    config, model = resolve_config(arguments)
    name = arguments.served_model_name or model
    if name in config.lora_modules:
        raise ConfigError(f"the model and an adapter are both named {name!r}; rename the adapter")
    if arguments.compile_level is not None:
        config.compile_level = arguments.compile_level
    if arguments.gpus:
        # Every process that we start inherits it.
        os.environ["CUDA_VISIBLE_DEVICES"] = arguments.gpus
    telemetry = Telemetry(
        metrics=arguments.enable_metrics,
        log_stats=arguments.log_stats,
        log_stats_file=arguments.log_stats_file,
        nvtx=arguments.enable_nvtx,
    )
    timeout, sockets = arguments.timeout, arguments.socket_path_prefix
    return Launch(config, name, timeout, arguments.cache_dir, transport, telemetry, sockets)


def _from_checkpoint(
    source: str, weights: str | None, cache_dir: Path | None, revision: str | None
) -> tuple[EngineConfig, str]:
    if weights is not None and weights != "random":
        if not holds_adapter(source, cache_dir, None):
            raise ConfigError(
                f"{source} already names the weights; --weights can only be 'random' here"
            )
        config, _ = _from_checkpoint(weights, None, cache_dir, revision)
        config.lora_modules[DEFAULT_ADAPTER] = source
        return config, weights
    base = source
    if not family_with_default(source) and holds_adapter(source, cache_dir, revision):
        base, revision = find_base(source, cache_dir, revision)
    family = family_with_default(base) or family_of_config(
        fetch(base, cache_dir, with_weights=False, revision=revision).read("config.json", dict)
    )
    # A family's own config may hold limits without which its state would not fit.
    own = shipped_configs().get(DEFAULT_LAYOUTS.get(family, family))
    config = load_config(own) if own else EngineConfig(model=family)
    return config, RANDOM_PREFIX + source if weights else source


def run_main(main: Callable[[], Coroutine[Any, Any, int]]) -> int:
    """The exit status of `main`. A start-up error is one line on stderr, and status 2."""
    keep_freed_memory()
    # Each connection takes a descriptor, and the usual limit is 1,024. Our children inherit this.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _DESCRIPTORS)), hard))
    try:
        return uvloop.run(main())
    except (StartupError, OSError) as error:
        announce(f"mstar: {error}", logging.ERROR)
        return 2
    except (asyncio.CancelledError, KeyboardInterrupt):
        return 130


class Shutdown:
    """SIGTERM or Ctrl-C ends `wait`. During start-up, or a second time, it cancels the task."""

    def __init__(self) -> None:
        self._main = asyncio.current_task()
        self._waiting = False
        self._asked = asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, self._on_signal)

    async def wait(self, *failures: Awaitable[object]) -> bool:
        """Wait for a signal or for one of `failures`. True means a signal."""
        self._waiting = True
        waits = [asyncio.ensure_future(waited) for waited in (self._asked.wait(), *failures)]
        try:
            await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._waiting = False
            for waited in waits:
                waited.cancel()
        return self._asked.is_set()

    def _on_signal(self) -> None:
        if self._waiting:
            self._asked.set()
        elif self._main:
            self._main.cancel()


def bind(host: str, port: int) -> socket.socket:
    """Claim the port now, so that a clash shows before the weights load."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except (OSError, OverflowError) as error:
        listener.close()
        raise StartupError(f"cannot listen on {host}:{port}: {error}") from None
    # While both have that option, a second server could bind the same port.
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)
    return listener


def listen(listener: socket.socket, backlog: int) -> None:
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    listener.listen(backlog)
