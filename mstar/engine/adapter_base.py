"""Serves `weights` that are a LoRA adapter: as its base, with the adapter for every request."""

import copy
import logging
from pathlib import Path

from msgspec import Struct

from mstar.config.schema import RANDOM_PREFIX, EngineConfig
from mstar.engine.download import fetch, is_hub_id
from mstar.errors import ConfigError, writing_to
from mstar.graph import Checkpoint
from mstar.lora.peft_config import CONFIG_FILE, WEIGHT_FILES
from mstar.processing.chat_template import processor_template
from mstar.processing.tokenizer_loader import TOKENIZER_FILES, has_tokenizer
from mstar.registry import find_family

log = logging.getLogger(__name__)

# In `lora_modules`, the name of the adapter that a request gets if it names none.
DEFAULT_ADAPTER = ""
_TEMPLATE_FILES = ("chat_template.json", "chat_template.jinja")


class _Origin(Struct):
    base_model_name_or_path: str | None = None
    revision: str | None = None


def holds_adapter(source: str, cache_dir: Path | None, revision: str | None) -> bool:
    if source in ("random", "tiny") or not (is_hub_id(source) or _is_folder(source)):
        return False
    return fetch(source, cache_dir, with_weights=False, revision=revision).has(CONFIG_FILE)


def find_base(source: str, cache_dir: Path | None, revision: str | None) -> tuple[str, str | None]:
    """The base that an adapter names, and its revision.

    Weights that lie beside an adapter may have it merged in already, so the named base comes first.
    """
    adapter = fetch(source, cache_dir, with_weights=False, revision=revision)
    origin = adapter.read(CONFIG_FILE, _Origin)
    if not (base := origin.base_model_name_or_path) and adapter.has("config.json"):
        return source, revision
    if base and _is_folder(base):
        return str(Path(base).expanduser().resolve()), None
    if base and is_hub_id(base):
        return base, origin.revision
    fault = f"its base {base!r} is neither a folder nor a Hugging Face id (owner/name)"
    advice = f"give the base as in 'mstar serve {source} --weights BASE'"
    if adapter.has("config.json"):
        advice += f", or remove {CONFIG_FILE} if the weights beside it have the adapter merged in"
    raise ConfigError(f"{source} is an adapter, but {fault if base else 'names no base'}; {advice}")


def with_base(config: EngineConfig, cache_dir: Path | None) -> EngineConfig:
    """If the config's weights hold an adapter, a copy that has it as the default one."""
    source = (config.weights or "").removeprefix(RANDOM_PREFIX)
    if not config.weights or source == find_family(config.model).default_weights:
        return config
    if not holds_adapter(source, cache_dir, config.revision):
        return config
    if chosen := config.lora_modules.get(DEFAULT_ADAPTER):
        if not _is_same(chosen, source):
            raise ConfigError(f"{source} holds an adapter, so it cannot be the base of {chosen}")
        return config
    base, revision = find_base(source, cache_dir, config.revision)
    if not _is_same(base, source) and holds_adapter(base, cache_dir, revision):
        raise ConfigError(f"the base of {source}, {base}, holds an adapter too; merge that first")
    log.info("%s is an adapter for %s", source, base)
    adapter = source
    if config.revision:
        # An entry of `lora_modules` has no revision.
        adapter = str(fetch(source, cache_dir, True, WEIGHT_FILES, config.revision).folder)
    based = copy.copy(config)
    vars(based).update(vars(config))
    based.weights, based.revision = config.weights.removesuffix(source) + base, revision
    based.lora_modules = {DEFAULT_ADAPTER: adapter} | config.lora_modules
    return based


def with_adapters_tokenizer(base: Checkpoint, config: EngineConfig, scratch: Path) -> Checkpoint:
    """The default adapter may have been trained with another chat template or end token.

    `config` has the adapters' local folders. Links to the files go into the new folder `scratch`.
    """
    adapters = {name: Checkpoint(Path(folder)) for name, folder in config.lora_modules.items()}
    served = (
        _overlay(base, adapters[DEFAULT_ADAPTER], scratch) if DEFAULT_ADAPTER in adapters else base
    )
    for name, adapter in adapters.items():
        if not config.chat_template and _template_of(adapter) not in (None, _template_of(served)):
            advice = "if it was trained with it, serve it alone or pass it to --chat-template"
            log.warning(
                "The adapter %r has its own chat template, which is not used; %s", name, advice
            )
    return served


def _overlay(base: Checkpoint, adapter: Checkpoint, scratch: Path) -> Checkpoint:
    files = {path.name: path for path in base.folder.iterdir()}
    has_template = bool(_template_of(adapter))
    for name in TOKENIZER_FILES * has_tokenizer(adapter) + _TEMPLATE_FILES * has_template:
        files.pop(name, None)
    own = filter(adapter.has, TOKENIZER_FILES + _TEMPLATE_FILES)
    with writing_to(scratch.parent):
        scratch.mkdir()
        for name, target in (files | {name: adapter.folder / name for name in own}).items():
            (scratch / name).symlink_to(target.absolute())
    return Checkpoint(scratch, base.random)


def _template_of(checkpoint: Checkpoint) -> object:
    if template := processor_template(checkpoint):
        return template
    if checkpoint.has("chat_template.jinja"):
        return (checkpoint.folder / "chat_template.jinja").read_text("utf-8", "replace")
    return checkpoint.read_optional("tokenizer_config.json", dict).get("chat_template")


def _is_folder(source: str) -> bool:
    return Path(source).expanduser().is_dir()


def _is_same(one: str, other: str) -> bool:
    return Path(one).expanduser().resolve() == Path(other).expanduser().resolve()
