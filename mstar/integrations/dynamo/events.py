"""Publishes the engine's events, for Dynamo's router and planner."""

from dynamo.llm import FpmDirectPublisher, KvEventPublisher, WorkerMetricsPublisher
from dynamo.runtime import Endpoint

from mstar.engine import CacheUsage, Engine, EngineEvent, PagesRemoved, PagesStored, StepLoad


async def publish_events(engine: Engine, endpoint: Endpoint) -> None:
    """From now on. A block of Dynamo's is one page."""
    size = engine.page_size
    pages = KvEventPublisher(endpoint, kv_block_size=size, enable_local_indexer=True)
    steps = FpmDirectPublisher(endpoint, str(endpoint.connection_id()))
    load = WorkerMetricsPublisher()
    await load.create_endpoint(endpoint)

    def publish(event: EngineEvent) -> None:
        match event:
            case PagesStored(hashes, parent, token_ids, adapter):
                ids, parent_id = list(map(_block_id, hashes)), _block_id(parent) if parent else None
                pages.publish_stored(
                    token_ids, [size] * len(ids), ids, parent_id, lora_name=adapter or None
                )
            case PagesRemoved(hashes):
                pages.publish_removed(list(map(_block_id, hashes)))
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


def _block_id(page_hash: bytes) -> int:
    return int.from_bytes(page_hash[:8], signed=True)
