"""What an engine publishes for a router outside it: its prefix cache's contents, and its load."""

from collections.abc import Callable

from msgspec import Struct

from mstar.kv_cache.pool import KVEvent
from mstar.protocol import StepLoad
from mstar.transport import messages as wire


class PagesStored(Struct):
    """The prefix cache gained full pages, each of which follows the one before."""

    hashes: list[bytes]
    # The hash of the page before the first. None at the start of a prompt.
    parent: bytes | None
    token_ids: list[int]
    # The name of the LoRA adapter whose requests can use them. None is the base model.
    adapter: str | None = None
    # Only requests with this `cache_salt` can use them.
    cache_salt: str | None = None


class PagesRemoved(Struct):
    hashes: list[bytes]


class CacheUsage(Struct):
    """The pages that requests hold."""

    pages: int


EngineEvent = PagesStored | PagesRemoved | CacheUsage | StepLoad


class EventMerger:
    """Reports replicas as one cache, which has a page for as long as any of them does."""

    def __init__(self, listener: Callable[[EngineEvent], None]) -> None:
        self._listener = listener
        self._holders: dict[bytes, set[int]] = {}
        self._used: dict[int, int] = {}

    def receive(self, rank: int, message: wire.KVEvents | wire.StepReport | wire.PeersLost) -> None:
        if isinstance(message, wire.PeersLost):
            held = [key for key, holders in self._holders.items() if rank in holders]
            message = wire.KVEvents(0, [KVEvent(key) for key in held])
        if isinstance(message, wire.StepReport):
            self._listener(message.load)
            return
        self._used[rank] = message.used
        events: list[EngineEvent] = [CacheUsage(sum(self._used.values()))]
        for page in message.events:
            if not self._changes_cache(rank, page):
                continue
            last = events[-1]
            if page.tokens is None:
                if not isinstance(last, PagesRemoved):
                    events.append(last := PagesRemoved([]))
            else:
                if not (isinstance(last, PagesStored) and last.hashes[-1] == page.parent):
                    last = PagesStored([], page.parent, [], page.adapter, page.cache_salt)
                    events.append(last)
                last.token_ids += page.tokens
            last.hashes.append(page.key)
        for event in events:
            self._listener(event)

    def _changes_cache(self, rank: int, page: KVEvent) -> bool:
        """True when the first replica gains a page, or the last one loses it."""
        before = self._holders.pop(page.key, set())
        if after := before - {rank} if page.tokens is None else before | {rank}:
            self._holders[page.key] = after
        return bool(before) != bool(after)
