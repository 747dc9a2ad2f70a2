from mstar.engine import CacheUsage, PagesRemoved, PagesStored
from mstar.engine.events import EventMerger
from mstar.kv_cache.pool import KVEvent
from mstar.transport.messages import KVEvents


def test_replicas_are_reported_as_one_cache():
    def events(rank, used, *pages):
        heard.clear()
        merger.receive(rank, KVEvents(used, list(pages)))
        return heard

    merger = EventMerger((heard := []).append)
    a, b, c = KVEvent(b"a", None, [1]), KVEvent(b"b", b"a", [2]), KVEvent(b"c", b"a", [3])
    assert events(0, 2, a, b) == [CacheUsage(2), PagesStored([b"a", b"b"], None, [1, 2])]
    assert events(1, 3, a, b, c) == [CacheUsage(5), PagesStored([b"c"], b"a", [3])]
    lost = [KVEvent(key) for key in (b"b", b"c", b"unknown")]
    assert events(0, 0, *lost) == [CacheUsage(3)]
    assert events(1, 1, *lost) == [CacheUsage(1), PagesRemoved([b"b", b"c"])]
