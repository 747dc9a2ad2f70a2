"""Publishes the prefix cache's contents and the load, for Dynamo's router and planner."""

from collections import Counter

from dynamo.llm import FpmDirectPublisher, KvEventPublisher, WorkerMetricsPublisher
from dynamo.runtime import Endpoint

from mstar.kv_cache.pool import KVEvent
from mstar.transport import messages as wire


class Publisher:
    """The engine is one worker to Dynamo, so the pages of its replicas are pooled."""

    def __init__(self, endpoint: Endpoint, page_size: int) -> None:
        self._endpoint = endpoint
        self._page_size = page_size
        self._pages = KvEventPublisher(endpoint, kv_block_size=page_size, enable_local_indexer=True)
        self._load = WorkerMetricsPublisher()
        self._steps = FpmDirectPublisher(endpoint, str(endpoint.connection_id()))
        self._held: set[tuple[int, bytes]] = set()
        self._holders: Counter[bytes] = Counter()
        self._used: dict[int, int] = {}

    async def start(self) -> None:
        await self._load.create_endpoint(self._endpoint)

    def hear(self, rank: int, news: wire.KVEvents | wire.StepLoad) -> None:
        if isinstance(news, wire.StepLoad):
            self._publish_step(news)
            return
        self._used[rank] = news.used
        self._load.publish(0, kv_used_blocks=sum(self._used.values()))
        for run in _runs([event for event in news.events if self._matters(rank, event)]):
            keys = [_block_id(event.key) for event in run]
            if run[0].tokens is None:
                self._pages.publish_removed(keys)
                continue
            tokens = [token for event in run for token in event.tokens or ()]
            parent = _block_id(run[0].parent) if run[0].parent else None
            self._pages.publish_stored(tokens, [self._page_size] * len(run), keys, parent)

    def _matters(self, rank: int, event: KVEvent) -> bool:
        """True when the first replica gains a page, or the last one loses it."""
        key = event.key
        if event.tokens is not None:
            self._held.add((rank, key))
            self._holders[key] += 1
            return self._holders[key] == 1
        if (rank, key) not in self._held:
            return False
        self._held.remove((rank, key))
        self._holders[key] -= 1
        return not self._holders[key] and self._holders.pop(key) == 0

    def _publish_step(self, step: wire.StepLoad) -> None:
        self._steps.publish(
            dp_rank=0,
            wall_time_secs=step.seconds,
            scheduled_num_prefill_requests=step.prefills,
            scheduled_sum_prefill_tokens=step.prefill_tokens,
            scheduled_sum_prefill_kv_tokens=step.prefill_past,
            scheduled_num_decode_requests=step.decodes,
            scheduled_sum_decode_kv_tokens=step.decode_past,
            queued_num_prefill_requests=step.queued_prefills,
            queued_sum_prefill_tokens=step.queued_prefill_tokens,
            queued_num_decode_requests=step.queued_decodes,
            queued_sum_decode_kv_tokens=step.queued_decode_past,
        )


def _runs(events: list[KVEvent]) -> list[list[KVEvent]]:
    """Neighbours that one message can carry: removals, or pages that each follow the last."""
    runs: list[list[KVEvent]] = []
    for event in events:
        last = runs[-1][-1] if runs else None
        stored = event.tokens is not None
        if (
            last
            and stored == (last.tokens is not None)
            and (not stored or event.parent == last.key)
        ):
            runs[-1].append(event)
        else:
            runs.append([event])
    return runs


def _block_id(key: bytes) -> int:
    return int.from_bytes(key[:8], signed=True)
