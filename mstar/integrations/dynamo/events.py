"""Publishes the engine's events, for Dynamo's router and planner."""

import hashlib
from collections import Counter

from dynamo.llm import FpmDirectPublisher, KvEventPublisher, WorkerMetricsPublisher
from dynamo.runtime import Endpoint
from msgspec import msgpack

from mstar.engine import CacheUsage, Engine, EngineEvent, PagesRemoved, PagesStored, StepLoad


async def publish_events(engine: Engine, endpoint: Endpoint) -> None:
    """From now on. A block of Dynamo's is one page."""
    size = engine.page_size
    blocks = BlockIds(size)
    pages = KvEventPublisher(endpoint, kv_block_size=size, enable_local_indexer=True)
    steps = FpmDirectPublisher(endpoint, str(endpoint.connection_id()))
    load = WorkerMetricsPublisher()
    await load.create_endpoint(endpoint)

    def publish(event: EngineEvent) -> None:
        match event:
            case PagesStored(_, _, token_ids, adapter, salt):
                ids, parent_id = blocks.add(event)
                pages.publish_stored(
                    token_ids, [size] * len(ids), ids, parent_id, lora_name=adapter, cache_salt=salt
                )
            case PagesRemoved(hashes):
                if ids := blocks.remove(hashes):
                    pages.publish_removed(ids)
            case CacheUsage(used):
                load.publish(0, kv_used_blocks=used)
            case StepLoad():
                steps.publish(
                    dp_rank=0,
                    wall_time_secs=event.seconds,
                    scheduled_num_prefill_requests=event.prefills,
                    scheduled_sum_prefill_tokens=event.prefill_tokens,
                    scheduled_sum_prefill_kv_tokens=event.prefill_past,
                    scheduled_num_decode_requests=event.decodes,
                    scheduled_sum_decode_kv_tokens=event.decode_past,
                    queued_num_prefill_requests=event.queued_prefills,
                    queued_sum_prefill_tokens=event.queued_prefill_tokens,
                    queued_num_decode_requests=event.queued_decodes,
                    queued_sum_decode_kv_tokens=event.queued_decode_past,
                )

    engine.subscribe(publish)


class BlockIds:
    """The router knows an adapter's block by the name and the tokens, and we also by the weights.

    After a name has changed its weights, two pages may thus be one block, which lasts as long as
    either. Otherwise the old page's eviction would hide the new one from the router.
    """

    def __init__(self, page_size: int) -> None:
        self._page_size = page_size
        # Only for the pages of adapters.
        self._ids: dict[bytes, int] = {}
        self._pages: Counter[int] = Counter()

    def add(self, event: PagesStored) -> tuple[list[int], int | None]:
        """The blocks of these pages, and the block before them."""
        parent = self._ids.get(event.parent, _block_id(event.parent)) if event.parent else None
        if not event.adapter:
            return list(map(_block_id, event.hashes)), parent
        block, size = parent, self._page_size
        for index, page in enumerate(event.hashes):
            tokens = event.token_ids[index * size : (index + 1) * size]
            known_by = event.adapter, event.cache_salt, block, tokens
            block = self._ids[page] = _block_id(hashlib.blake2b(msgpack.encode(known_by)).digest())
            self._pages[block] += 1
        return [self._ids[page] for page in event.hashes], parent

    def remove(self, pages: list[bytes]) -> list[int]:
        """The blocks that have no page left."""
        gone = []
        for page in pages:
            block = self._ids.pop(page, _block_id(page))
            if (left := self._pages.pop(block, 1) - 1) > 0:
                self._pages[block] = left
            else:
                gone.append(block)
        return gone


def _block_id(page_hash: bytes) -> int:
    return int.from_bytes(page_hash[:8], signed=True)
