"""The command-line flags for LoRA adapters, under vLLM's names."""

import argparse
import logging

from msgspec import Struct

from mstar.config.documents import Unreadable, read_json
from mstar.config.schema import EngineConfig, parse_config
from mstar.config.strict import convert
from mstar.errors import ConfigError

log = logging.getLogger(__name__)


class _Module(Struct):
    name: str
    path: str
    # vLLM only shows it as the adapter's `parent`, which for us is always the served name.
    base_model_name: str | None = None


def add_lora_flags(parser: argparse.ArgumentParser) -> None:
    flag = parser.add_argument
    flag(
        "--lora-modules",
        type=_module,
        nargs="+",
        action="extend",
        default=[],
        metavar="NAME=PATH",
        help="LoRA adapters, each a folder or a Hugging Face id, that requests pick by name",
    )
    flag("--max-loras", type=int, help="how many adapters are on the device at once")
    flag("--max-lora-rank", type=int, help="the largest rank that an adapter may have")
    flag("--allow-runtime-lora", action="store_true", help="let adapters be loaded while serving")
    flag("--enable-lora", action="store_true", help="not needed; accepted as vLLM requires it")


def apply_lora_flags(arguments: argparse.Namespace, config: EngineConfig) -> None:
    """The adapters are added to the config's, and replace those of the same names."""
    names = [module.name for module in arguments.lora_modules]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise ConfigError(f"--lora-modules names {twice!r} twice")
    config.lora_modules |= {module.name: module.path for module in arguments.lora_modules}
    config.allow_runtime_lora |= arguments.allow_runtime_lora
    for key in ("max_loras", "max_lora_rank"):
        if (value := getattr(arguments, key)) is not None:
            setattr(config, key, getattr(parse_config({"model": config.model, key: value}), key))
    if arguments.enable_lora and not (config.lora_modules or config.allow_runtime_lora):
        log.warning("--enable-lora alone does nothing; add --lora-modules or --allow-runtime-lora")


def _module(text: str) -> _Module:
    if text.lstrip().startswith("{"):
        try:
            module = convert(read_json(text), _Module, argparse.ArgumentTypeError)
        except Unreadable as error:
            raise argparse.ArgumentTypeError(f"{text!r} is not valid JSON: {error}") from None
    else:
        name, _, path = text.partition("=")
        module = _Module(name, path)
    if not (module.name and module.path):
        raise argparse.ArgumentTypeError(f"{text!r} needs a name and a path, as in NAME=PATH")
    return module
