from mstar.config.placement import Instance
from mstar.engine.router import Router

REPLICAS = (Instance((0, 1), 2), Instance((2, 3), 2))
ONE, OTHER = [1] * 100, [2] * 100


def test_requests_go_to_the_replica_with_less_to_do():
    router = Router()
    assert [router.acquire(REPLICAS, []) for _ in range(4)] == [0, 2, 0, 2]
    router.release(2)
    assert router.acquire(REPLICAS, []) == 2


def test_a_prefix_returns_to_its_replica_until_that_is_much_busier():
    router = Router()
    for prompt, rank in ((ONE, 0), (OTHER, 2)):
        assert router.acquire(REPLICAS, prompt) == rank
        router.release(rank)
    assert [router.acquire(REPLICAS, [*OTHER, n]) for n in range(6)] == [2, 2, 2, 2, 0, 0]
