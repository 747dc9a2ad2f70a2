"""Chooses a worker's device, and sizes and allocates its caches."""

import math
from collections.abc import Mapping

import torch

from mstar.config.schema import EngineConfig
from mstar.deployment import Deployment
from mstar.distributed.parallel import Group
from mstar.errors import StartupError
from mstar.graph.resources import ContextCache, PagedCache, RecurrentState, Resource, StateSlots
from mstar.kv_cache.attention import CrossAttentionManager, FullAttentionManager
from mstar.kv_cache.manager import CacheManager
from mstar.kv_cache.pool import HostPool
from mstar.kv_cache.sliding_window import SlidingWindowManager
from mstar.kv_cache.slots import RecurrentStateManager, SlotManager
from mstar.layers.storage import KVStorage, SlotStorage, Storage
from mstar.worker.cgroup import host_memory

_GPU_SHARE = 0.9
# For activations, graphs, sampler tables and attention scratch.
_GPU_HEADROOM_BYTES = 3 << 30
# Under gpu_memory_fraction, where the last tenth of the card is not there to spill into.
_FRACTION_HEADROOM_BYTES = (1 << 30, 6 << 30)
_CPU_SHARE, _CPU_FREE_SHARE = 0.25, 0.5
# The most that a recurrent state of no set size takes of the memory for caches.
_RECURRENT_SHARE = 0.5
_CPU_MAX_BYTES = 8 << 30
_DEFAULT_BATCH_TOKENS = {"cuda": 2048, "cpu": 512}


def choose_device(config: EngineConfig, rank: int) -> tuple[torch.device, torch.dtype]:
    available = torch.cuda.device_count() if config.device != "cpu" else 0
    if config.device == "cuda" and not available:
        raise StartupError("the config says 'device: cuda', but PyTorch sees no GPU")
    index = config.device_of(rank)
    if available and index >= available:
        raise StartupError(
            f"rank {rank} needs GPU {index}, but only {available} can be seen; "
            f"'rank_devices: {{{rank}: 0}}' shares the first"
        )
    device = torch.device("cuda", index) if available else torch.device("cpu")
    if config.dtype != "auto":
        return device, getattr(torch, config.dtype)
    if not available:
        return device, torch.float32
    major, _ = torch.cuda.get_device_capability(device)
    return device, torch.bfloat16 if major >= 8 else torch.half


def allocate_state(
    deployment: Deployment,
    rank: int,
    resources: list[Resource],
    device: torch.device,
    dtype: torch.dtype,
    groups: Mapping[str, Group],
) -> tuple[dict[str, CacheManager], dict[str, Storage]]:
    """Call this once the weights are loaded: caches of no set size share what is left.

    `groups` has, per resource, the ranks that divide it.
    """
    pools: dict[str, CacheManager] = {}
    storages: dict[str, Storage] = {}
    for slots in (r for r in resources if isinstance(r, StateSlots)):
        count = deployment.slots[slots.name].max_num_slots
        count = count or _slot_count(deployment, rank, slots, device, groups[slots.name])
        slot_manager = RecurrentStateManager if isinstance(slots, RecurrentState) else SlotManager
        pools[slots.name] = slot_manager(slots.name, count)
        try:
            storages[slots.name] = SlotStorage(slots, count, device, groups[slots.name])
        except RuntimeError as error:
            raise StartupError(
                f"{count} slots of {slots.name!r} do not fit in memory; lower its max_num_slots"
            ) from error
    caches = [r for r in resources if isinstance(r, PagedCache)]
    budget = _memory_budget(deployment, rank, device)
    for cache, fitting in _page_counts(deployment, caches, budget, dtype.itemsize, groups).items():
        settings, group = deployment.caches[cache.name], groups[cache.name]
        # The leader hands out page numbers that every rank must have.
        [pages] = group.minimum([fitting], device)
        pool = pools[cache.name] = _build_manager(deployment, cache, pages, device)
        pool.short_context = cache.short_context
        if settings.keeps_prefixes(group.size):
            pool.prefix_salt = settings.prefix_cache_salt
        try:
            storages[cache.name] = KVStorage(cache, pages, settings.page_size, device, dtype, group)
            if count := settings.cpu_offload_pages:
                pool.host = HostPool(cache.name, count)
                storages[cache.name].reserve_host_pages(count)
        except RuntimeError as error:
            raise StartupError(
                f"{pages} pages of {cache.name!r} do not fit in memory; "
                "lower its max_num_pages or cpu_offload_pages"
            ) from error
    return pools, storages


def max_batch_tokens(config: EngineConfig, device: torch.device) -> int:
    return config.max_batch_tokens or _DEFAULT_BATCH_TOKENS[device.type]


def _build_manager(
    deployment: Deployment, cache: PagedCache, pages: int, device: torch.device
) -> CacheManager:
    sizes = cache.name, pages, deployment.caches[cache.name].page_size, deployment.max_length(cache)
    if pages < len(cache.groups):
        raise StartupError(
            f"{cache.name!r} needs a page for each of its {len(cache.groups)} groups of layers; "
            "raise its max_num_pages"
        )
    if any(windows := [group.window for group in cache.groups]):
        return SlidingWindowManager(*sizes, windows, max_batch_tokens(deployment.config, device))
    manager = CrossAttentionManager if isinstance(cache, ContextCache) else FullAttentionManager
    return manager(*sizes)


def page_bytes(cache: PagedCache, page_size: int, itemsize: int, group: Group) -> int:
    """Of one rank's part of a page."""
    heads = len(group.partition(cache.kv_heads, "KV heads"))
    return cache.layers_per_page * 2 * page_size * heads * cache.head_dim * itemsize


def room_on_gpu(config: EngineConfig, device: torch.device) -> float:
    """The bytes that this worker may still take. Raises if it already holds too many."""
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    if config.gpu_memory_fraction is None:
        return free
    allowed, held = total * config.gpu_memory_fraction, torch.cuda.memory_reserved(device)
    if held > allowed:
        raise StartupError(
            f"the worker needs {held / 2**30:.2f} GiB, and gpu_memory_fraction allows "
            f"{allowed / 2**30:.2f}; raise it, or lower max_num_pages"
        )
    return min(free, allowed - held)


def _memory_budget(deployment: Deployment, rank: int, device: torch.device) -> float:
    ranks, config = deployment.placement.ranks, deployment.config
    if device.type == "cpu":
        limit, free = host_memory()
        return min(limit * _CPU_SHARE, free * _CPU_FREE_SHARE, _CPU_MAX_BYTES) / len(ranks)
    if config.gpu_memory_fraction:
        room = room_on_gpu(config, device)
        # A small share still gets a cache, and then captures fewer graphs.
        least, most = _FRACTION_HEADROOM_BYTES
        return room - min(max(room / 4, least), most)
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    sharers = sum(config.device_of(other) == config.device_of(rank) for other in ranks)
    own_share = total * _GPU_SHARE / sharers - torch.cuda.memory_reserved(device)
    return min(own_share, free * _GPU_SHARE) - _GPU_HEADROOM_BYTES


def _slot_count(
    deployment: Deployment, rank: int, slots: StateSlots, device: torch.device, group: Group
) -> int:
    requests = deployment.config.max_concurrent_requests
    if not isinstance(slots, RecurrentState):
        return requests
    room = _RECURRENT_SHARE * _memory_budget(deployment, rank, device)
    fitting = max(
        1, int(room / torch.float32.itemsize / math.prod(slots.shape_per_rank(group.size)))
    )
    return min(requests, *group.minimum([fitting], device))


def _page_counts(
    deployment: Deployment,
    caches: list[PagedCache],
    budget: float,
    itemsize: int,
    groups: Mapping[str, Group],
) -> dict[PagedCache, int]:
    """Unsized caches each hold the same number of full-length sequences."""
    counts: dict[PagedCache, int] = {}
    pages_per_sequence: dict[PagedCache, int] = {}
    bytes_per_sequence = 0
    for cache in caches:
        settings = deployment.caches[cache.name]
        page = page_bytes(cache, settings.page_size, itemsize, groups[cache.name])
        if settings.max_num_pages:
            counts[cache] = settings.max_num_pages
            budget -= settings.max_num_pages * page
        else:
            blocks = -(-deployment.max_length(cache) // settings.page_size)
            pages_per_sequence[cache] = blocks * len(cache.groups)
            bytes_per_sequence += pages_per_sequence[cache] * page
    # More than one per request, since a request may fork.
    most_sequences = 4 * deployment.config.max_concurrent_requests
    for cache, pages in pages_per_sequence.items():
        counts[cache] = int(pages * min(budget / bytes_per_sequence, most_sequences))
        if counts[cache] < 1:
            raise StartupError(
                f"no memory is left for {cache.name!r}; free the device, "
                "raise gpu_memory_fraction, or set its max_num_pages"
            )
    return counts
