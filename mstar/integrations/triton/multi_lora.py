"""multi_lora.json, in which Triton's vLLM backend maps the names of adapters to their folders."""

import asyncio
import logging
from collections.abc import Awaitable
from pathlib import Path

from msgspec import structs

from mstar.engine import Engine, EngineConfig
from mstar.errors import ConfigError, RequestError, StartupError
from mstar.graph import Checkpoint

log = logging.getLogger(__name__)

MULTI_LORA = "multi_lora.json"
_POLL_SECONDS = 1


def read_multi_lora(folder: Path) -> dict[str, str]:
    """`folder` is that of the model's version. Paths may be relative to it."""
    listed = Checkpoint(folder).read_optional(MULTI_LORA, dict[str, str])
    if not all([*listed, *listed.values()]):
        raise ConfigError(f"{folder / MULTI_LORA} has an empty name or path")
    return {
        name: str(folder / source) if (folder / source).is_dir() else source
        for name, source in listed.items()
    }


def with_adapters(config: EngineConfig, listed: dict[str, str]) -> EngineConfig:
    if twice := sorted(listed.keys() & config.lora_modules.keys()):
        raise ConfigError(f"the adapter {twice[0]!r} is in both {MULTI_LORA} and lora_modules")
    return structs.replace(config, lora_modules=config.lora_modules | listed)


async def follow_multi_lora(engine: Engine, folder: Path, listed: dict[str, str]) -> None:
    """Loads and unloads adapters as the file changes. `listed` is what it held at the start."""
    ours, fault = set(listed), ""
    while True:
        await asyncio.sleep(_POLL_SECONDS)
        try:
            before, listed, fault = listed, await asyncio.to_thread(read_multi_lora, folder), ""
        except StartupError as error:
            if fault != (fault := str(error)):
                log.error("The adapters stay as they are: %s", fault)
            continue
        for name in ours - listed.keys():
            ours.remove(name)
            await _succeeds(engine.unload_adapter(name), f"unload the adapter {name!r}")
        for name, source in listed.items() - before.items():
            loading = engine.load_adapter(name, source, replace=name in ours)
            if await _succeeds(loading, f"load the adapter {name!r}"):
                ours.add(name)


async def _succeeds(change: Awaitable[None], what: str) -> bool:
    try:
        await change
    except RequestError as error:
        log.error("Cannot %s: %s", what, error)
        return False
    return True
