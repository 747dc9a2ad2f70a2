"""A worker's LoRA adapters: the slots of its nodes, and the loading of adapters."""

import functools
import logging
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor

from mstar.config.schema import EngineConfig
from mstar.deployment import Deployment
from mstar.errors import StartupError
from mstar.layers.loading.weights import Weights
from mstar.layers.lora.slots import AdapterSlots
from mstar.layers.lora.targets import Target, find_targets
from mstar.layers.lora.weights import adapted_modules, digest_of, read_adapter
from mstar.lora.names import Layers, Shape, find_candidates, join_layers
from mstar.lora.peft_config import naming_adapter
from mstar.transport import messages as wire

log = logging.getLogger(__name__)


class WorkerAdapters:
    """Make it before the caches are sized. `modules` has those of this rank's nodes."""

    def __init__(
        self,
        deployment: Deployment,
        rank: int,
        modules: Mapping[str, object],
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        config, model = deployment.config, deployment.model
        self._most_rank = config.max_lora_rank or 0
        # What the ranks have in common is done by the first.
        is_first = rank == deployment.placement.ranks[0]
        self._base = model.checkpoint if is_first else None
        self.slots: dict[str, AdapterSlots] = {}
        self.layers: dict[str, Shape | None] = {}
        self._without_slots: set[str] = set()
        self._reader = ThreadPoolExecutor(1, "mstar-adapters")
        self._loading: deque[tuple[int, Future[tuple[str, dict[str, Tensor]]]]] = deque()
        if not (config.max_loras and (config.lora_modules or config.allow_runtime_lora)):
            return
        wanted = None if config.allow_runtime_lora else _modules_of(config.lora_modules)
        for name, module in modules.items():
            targets, layers = find_targets(module)
            self.layers = join_layers(self.layers, layers)
            if targets := _among(targets, wanted):
                self.slots[name] = AdapterSlots(
                    targets, config.max_loras, self._most_rank, device, dtype
                )
            self._without_slots |= layers.keys() - _shapes_of(targets).keys()
        # An adapter may also be for a node that this layout leaves out, as the encode role does.
        for name in model.nodes.keys() - deployment.placement.nodes if is_first else ():
            empty = Weights(model.checkpoint, torch.device("meta"), dtype)
            with empty.as_default():
                _, layers = find_targets(model.nodes[name].build(empty))
            self.layers = join_layers(self.layers, layers)

    def start_loading(self, message: wire.LoadAdapter, wake: Callable[[], None]) -> None:
        """A thread reads it, so that the steps go on meanwhile."""
        self._loading.append((message.number, future := self._reader.submit(self._read, message)))
        future.add_done_callback(lambda _: wake())

    def finish_loading(self) -> Iterator[wire.AdapterLoaded]:
        while self._loading and self._loading[0][1].done():
            number, future = self._loading.popleft()
            if error := future.exception():
                if not isinstance(error, StartupError):
                    log.error("An adapter could not be read", exc_info=error)
                yield wire.AdapterLoaded(number, str(error) or type(error).__name__)
                continue
            digest, by_node = future.result()
            for node, packed in by_node.items():
                self.slots[node].add(number, packed)
            yield wire.AdapterLoaded(number, "", digest, list(by_node))

    def unload(self, number: int) -> None:
        for slots in self.slots.values():
            slots.remove(number)

    @torch.inference_mode()
    def _read(self, message: wire.LoadAdapter) -> tuple[str, dict[str, Tensor]]:
        adapter = read_adapter(Path(message.folder), message.layers, self._most_rank, self._base)
        if not self._without_slots.isdisjoint(adapter):
            raise StartupError("its files changed during the start")
        packed = {node: slots.pack(adapter) for node, slots in self.slots.items()}
        return digest_of(adapter), {node: own for node, own in packed.items() if own is not None}


def check_adapters(config: EngineConfig, layers_by_rank: list[Layers]) -> None:
    """Raises what loading them would, as far as that needs none of the base's weights."""
    layers = functools.reduce(join_layers, layers_by_rank)
    for name, folder in config.lora_modules.items() if config.max_lora_rank else ():
        with naming_adapter(name or folder, StartupError):
            read_adapter(Path(folder), layers, config.max_lora_rank or 0, None)


def _modules_of(folders: Mapping[str, str]) -> set[tuple[str, Shape]]:
    modules: set[tuple[str, Shape]] = set()
    for name, folder in folders.items():
        with naming_adapter(name or folder, StartupError):
            modules.update(adapted_modules(Path(folder)).items())
    return modules


def _among(targets: list[Target], modules: set[tuple[str, Shape]] | None) -> list[Target]:
    """If the adapters are known, the layers that none of them changes stay as they are."""
    if modules is None:
        return targets
    names = find_candidates(modules, _shapes_of(targets))
    return [target for target in targets if any(part.name in names for part in target.parts)]


def _shapes_of(targets: list[Target]) -> dict[str, Shape]:
    return {part.name: part.shape for target in targets for part in target.parts}
