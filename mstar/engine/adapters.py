"""The LoRA adapters that requests can name, from their download to their last request's end."""

import asyncio
import contextlib
import itertools
import logging
import shutil
from collections import Counter
from collections.abc import Callable, Collection
from pathlib import Path

from msgspec import structs

from mstar.config.placement import Placement
from mstar.config.schema import EngineConfig
from mstar.engine.download import fetch
from mstar.errors import BadRequest, NotFound, RequestError, StartupError, writing_to
from mstar.lora.names import Layers, Shape, join_layers
from mstar.lora.peft_config import WEIGHT_FILES, PeftConfig, find_weight_file, naming_adapter
from mstar.transport import messages as wire

log = logging.getLogger(__name__)

_MOST_DEFAULT_SLOTS = 16
# The least room that is kept by default for adapters that are yet to come.
_RUNTIME_SLOTS, _RUNTIME_RANK = 8, 64
_LONGEST_NAME = 256


def resolve_adapters(config: EngineConfig, cache_dir: Path | None) -> EngineConfig:
    """A copy whose adapters are local folders, and whose LoRA limits are set if it has LoRA."""
    if not (config.lora_modules or config.allow_runtime_lora):
        return config
    folders, ranks = {}, [_RUNTIME_RANK * config.allow_runtime_lora]
    for name, source in config.lora_modules.items():
        with naming_adapter(name or source, StartupError):
            folders[name], rank = _fetch(source, cache_dir, config.max_lora_rank)
        ranks.append(rank)
    slots = max(min(len(folders), _MOST_DEFAULT_SLOTS), _RUNTIME_SLOTS * config.allow_runtime_lora)
    resolved = structs.replace(
        config,
        lora_modules=folders,
        max_loras=config.max_loras or slots,
        max_lora_rank=config.max_lora_rank or max(ranks),
    )
    vars(resolved).update(vars(config))
    return resolved


class AdapterRegistry:
    """Every worker holds every adapter in host memory, under a number that is never used again."""

    def __init__(
        self,
        config: EngineConfig,
        placement: Placement,
        scratch: Path,
        post: Callable[[int, wire.Message], None],
    ) -> None:
        self._config, self._placement, self._post = config, placement, post
        self._scratch = scratch
        # By number, all that the workers hold.
        self._held: dict[int, wire.Adapter] = {}
        self._down: set[int] = set()
        self._all_up = asyncio.Event()
        self._all_up.set()
        # The names, with the folder or hub id that each was given as.
        self.sources: dict[str, str] = {}
        self._adapters: dict[str, wire.Adapter] = {}
        self._loading: set[str] = set()
        # By number. An adapter's name counts as one of its holders.
        self._holders: Counter[int] = Counter()
        self._numbers = itertools.count(1)
        self._layers: dict[str, Shape | None] = {}
        self._replies: dict[tuple[int, int], asyncio.Future[wire.AdapterLoaded]] = {}
        self._failure: str | None = None

    def add_layers(self, layers: Layers) -> None:
        self._layers = join_layers(self._layers, layers)

    async def load_configured(self, sources: dict[str, str]) -> None:
        for name, folder in self._config.lora_modules.items():
            with naming_adapter(name or sources[name], StartupError):
                await self._load(name, sources[name], folder)

    async def load(self, name: str, source: str, replace: bool, cache_dir: Path | None) -> None:
        self._check_allowed()
        if not (0 < len(name) <= _LONGEST_NAME and name.isprintable()):
            raise BadRequest(f"an adapter's name has 1 to {_LONGEST_NAME} printable characters")
        if name in self._loading or (name in self._adapters and not replace):
            raise BadRequest(f"an adapter named {name!r} is already loaded; unload it first")

        async def load() -> None:
            with naming_adapter(name, BadRequest):
                most = self._config.max_lora_rank
                folder, _ = await asyncio.to_thread(_fetch, source, cache_dir, most)
                await self._load(name, source, folder)

        self._loading.add(name)
        loading = asyncio.create_task(load())
        loading.add_done_callback(lambda _: self._loading.remove(name))
        # A caller that gives up must not leave it on some of the workers.
        await asyncio.shield(loading)

    def unload(self, name: str) -> None:
        self._check_allowed()
        adapter = self._find(name or None)
        del self._adapters[name], self.sources[name]
        self.release(adapter)

    def acquire(self, name: str | None) -> wire.Adapter | None:
        """It stays on the workers until `release`. The one with no name, if any, is the default."""
        if not name and "" not in self._adapters:
            return None
        adapter = self._find(name or "")
        self._holders[adapter.number] += 1
        return adapter

    def release(self, adapter: wire.Adapter | None) -> None:
        if adapter:
            self._holders[adapter.number] -= 1
            if not self._holders[adapter.number]:
                del self._holders[adapter.number]
                self._free(adapter.number)

    def receive(self, rank: int, reply: wire.AdapterLoaded) -> None:
        if not (future := self._replies.pop((reply.number, rank))).done():
            future.set_result(reply)

    def fail(self, reason: str) -> None:
        """The workers will answer no more."""
        self._failure = reason
        self.on_lost(self._placement.ranks, reason)
        self._all_up.set()

    def on_lost(self, ranks: Collection[int], reason: str) -> None:
        self._down.update(ranks)
        self._all_up.clear()
        for number, rank in list(self._replies):
            if rank in ranks:
                self.receive(rank, wire.AdapterLoaded(number, reason))

    async def restore(self, ranks: Collection[int]) -> None:
        """Load every adapter on restarted workers. Raises `StartupError`."""
        adapters = list(self._held.values())
        self._holders.update(adapter.number for adapter in adapters)
        try:
            for adapter in adapters:
                replies = await self._ask(ranks, adapter.number, str(self._copy_of(adapter.number)))
                for reply in replies:
                    if reply.digest != adapter.digest:
                        fault = reply.fault or "its files have changed"
                        raise StartupError(f"adapter {adapter.name!r}: {fault}")
            self._down.difference_update(ranks)
            if not self._down:
                self._all_up.set()
        finally:
            for adapter in adapters:
                self.release(adapter)

    async def _ask(
        self, ranks: Collection[int], number: int, folder: str
    ) -> list[wire.AdapterLoaded]:
        futures = []
        for rank in ranks:
            futures.append(asyncio.get_running_loop().create_future())
            self._replies[number, rank] = futures[-1]
            self._post(rank, wire.LoadAdapter(number, folder, self._layers))
        return await asyncio.gather(*futures)

    def _copy_of(self, number: int) -> Path:
        return self._scratch / f"adapter-{number}"

    async def _load(self, name: str, source: str, folder: str) -> None:
        number = next(self._numbers)
        if self._placement.has_replicas:
            # A restart needs these very weights, and their owner may replace or remove the files.
            await asyncio.to_thread(_copy, Path(folder), self._copy_of(number))
        while self._down and not self._failure:
            await self._all_up.wait()
        replies = await self._ask(() if self._failure else self._placement.ranks, number, folder)
        if self._failure:
            raise RequestError(self._failure, 503)
        faults = [reply.fault for reply in replies if reply.fault]
        if faults or len({reply.digest for reply in replies}) > 1:
            self._free(number)
            if self._down:
                raise RequestError("a replica failed while it was loading; retry later", 503)
            raise StartupError(next(iter(faults), "its files changed while they were read"))
        nodes = frozenset(node for reply in replies for node in reply.nodes)
        self.release(self._adapters.get(name))
        adapter = wire.Adapter(number, name, replies[0].digest, nodes)
        self._adapters[name] = self._held[number] = adapter
        self.sources[name], self._holders[number] = source, 1
        log.info("Loaded the adapter %r for %s", name or source, ", ".join(sorted(nodes)))

    def _free(self, number: int) -> None:
        """A leader tells its followers, who may yet have steps with the adapter to run."""
        self._held.pop(number, None)
        shutil.rmtree(self._copy_of(number), ignore_errors=True)
        for rank in set(self._placement.ranks) - self._down:
            if (group := self._placement.tp_group_of(rank)) is None or group.leader == rank:
                self._post(rank, wire.UnloadAdapter(number))

    def _find(self, name: str | None) -> wire.Adapter:
        if name not in self._adapters:
            raise NotFound(f"no adapter named {name or ''!r:.300} is loaded")
        return self._adapters[name]

    def _check_allowed(self) -> None:
        if not self._config.allow_runtime_lora:
            raise RequestError("adapters change at run time only with allow_runtime_lora", 403)


def _fetch(source: str, cache_dir: Path | None, most: int | None) -> tuple[str, int]:
    """Its folder and its largest rank. Its weights are fetched only if its config will do."""
    folder = fetch(source, cache_dir, with_weights=False).folder
    rank = PeftConfig.read(folder).largest_rank
    if most and rank > most:
        raise StartupError(f"its rank is {rank}, and max_lora_rank is {most}")
    if not Path(source).expanduser().is_dir():
        _download_weights(source, cache_dir)
    return str(find_weight_file(folder).parent), rank


def _copy(folder: Path, target: Path) -> None:
    with writing_to(target):
        target.mkdir()
        for path in (folder / "adapter_config.json", find_weight_file(folder)):
            shutil.copyfile(path, target / path.name)


def _download_weights(repository: str, cache_dir: Path | None) -> None:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    for name in WEIGHT_FILES:
        with contextlib.suppress(EntryNotFoundError):
            hf_hub_download(repository, name, cache_dir=cache_dir)
            return
