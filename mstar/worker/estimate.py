"""What each rank will hold, worked out with no device and no weights.

Run as a script, it builds the nodes that standard input describes, and prints any refusal.
"""

import math
import sys
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import torch
from torch import Tensor, nn

from mstar.config.schema import EngineConfig
from mstar.deployment import Deployment
from mstar.distributed.parallel import ALONE, Group, Parallel
from mstar.distributed.process_groups import places_of
from mstar.errors import ConfigError, StartupError
from mstar.graph.model import resources_of
from mstar.graph.nodes import AutoregressiveNode, Node
from mstar.graph.resources import Attention, PagedCache, Resource, StateSlots
from mstar.layers.attention.backends import has_kernels
from mstar.layers.loading.weights import Weights
from mstar.lora.names import Layers
from mstar.processing.checkpoint import Checkpoint
from mstar.transport.settings import Role
from mstar.worker.adapters import WorkerAdapters, check_adapters
from mstar.worker.building import build_module
from mstar.worker.memory import choose_device, page_bytes


@dataclass
class Estimate:
    """Bytes, by the name of the node or resource."""

    weights: dict[str, int] = field(default_factory=dict)
    adapters: dict[str, int] = field(default_factory=dict)
    samplers: dict[str, int] = field(default_factory=dict)
    states: dict[str, int] = field(default_factory=dict)
    # Per token, for the caches that take what is left.
    unsized: dict[str, int] = field(default_factory=dict)
    host: dict[str, int] = field(default_factory=dict)
    lora_layers: Layers = field(default_factory=dict)

    @property
    def device_bytes(self) -> int:
        parts = self.weights, self.adapters, self.samplers, self.states
        return sum(sum(part.values()) for part in parts)


def estimate_ranks(deployment: Deployment, on_gpu: bool, dtype: torch.dtype) -> dict[int, Estimate]:
    """Also raises for an adapter that does not fit the model."""
    ranks = deployment.placement.ranks
    estimates = {rank: estimate_rank(deployment, rank, on_gpu, dtype) for rank in ranks}
    check_adapters(deployment.config, [estimate.lora_layers for estimate in estimates.values()])
    return estimates


def estimate_rank(deployment: Deployment, rank: int, on_gpu: bool, dtype: torch.dtype) -> Estimate:
    """Raises what loading this rank would, where the cause lies in the config."""
    estimate, requests = Estimate(), deployment.config.max_concurrent_requests
    resources: dict[Resource, Group] = {}
    modules = {}
    for name, instance in deployment.placement.hosted[rank].items():
        node, parallel = deployment.model.nodes[name], places_of(instance, rank)
        module = modules[name] = _build_empty(deployment, node, parallel, dtype, on_gpu)
        estimate.weights[name] = tensor_bytes(module)
        resources |= dict.fromkeys(resources_of(node), parallel.whole)
        if isinstance(node, AutoregressiveNode):
            estimate.samplers[name] = (requests + 1) * node.vocab_size * torch.int16.itemsize
    adapters = WorkerAdapters(deployment, rank, modules, torch.device("meta"), dtype)
    estimate.adapters = {name: slots.memory.nbytes for name, slots in adapters.slots.items()}
    estimate.lora_layers = adapters.layers
    # Each pool has one page more than it hands out, for padding.
    for resource, group in resources.items():
        name = resource.name
        if isinstance(resource, StateSlots):
            count = (deployment.slots[name].max_num_slots or requests) + 1
            size = math.prod(resource.shape_per_rank(group.size))
            estimate.states[name] = count * size * torch.float32.itemsize
        elif isinstance(resource, PagedCache):
            settings = deployment.caches[name]
            page = page_bytes(resource, settings.page_size, dtype.itemsize, group)
            if settings.max_num_pages:
                estimate.states[name] = (settings.max_num_pages + 1) * page
            else:
                estimate.unsized[name] = page * len(resource.groups) // settings.page_size
            if settings.cpu_offload_pages:
                estimate.host[name] = (settings.cpu_offload_pages + 1) * page
        elif isinstance(resource, Attention):
            # This raises for a back end that cannot run here.
            has_kernels(resource, deployment.attention[name], on_gpu, dtype)
    return estimate


def tensor_bytes(module: object) -> int:
    """Of parameters, buffers and plain attributes. Tensors that share memory count once."""
    storages = {}
    for part in module.modules() if isinstance(module, nn.Module) else [module]:
        held = list(getattr(part, "__dict__", {}).values())
        if isinstance(part, nn.Module):
            held += [*part.parameters(recurse=False), *part.buffers(recurse=False)]
            held += getattr(part, "packed", [])
        for storage in (value.untyped_storage() for value in held if isinstance(value, Tensor)):
            storages[id(storage)] = storage
    return sum(storage.nbytes() for storage in storages.values())


def _build_empty(
    deployment: Deployment, node: Node, parallel: Parallel, dtype: torch.dtype, on_gpu: bool
) -> object:
    weights = Weights(deployment.model.checkpoint, torch.device("meta"), dtype)
    try:
        # Quantization saves no memory on a CPU.
        return build_module(node, deployment.placement, weights, parallel, quantizes=on_gpu)
    except StartupError as error:
        if parallel.tensor.size == 1:
            raise
        # If it cannot be built whole either, the split is not to blame.
        _build_empty(deployment, node, ALONE, dtype, on_gpu)
        raise ConfigError(f"node {node.name!r}: {error}; choose another tp_size") from None


def _main() -> int:
    shape = tuple[EngineConfig, str, Role | None]
    config, folder, role = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=shape)
    try:
        deployment = Deployment(config, Checkpoint(Path(folder)), role)
        [(device, dtype), *_] = [choose_device(config, r) for r in deployment.placement.ranks]
        estimate_ranks(deployment, device.type == "cuda", dtype)
    except StartupError as error:
        print(error)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(_main())
