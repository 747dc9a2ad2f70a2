"""Which graphs are captured, and the memory that they and the caches may take."""

import gc
import random
import re

import pytest
import torch

from mstar.config.schema import parse_config
from mstar.deployment import Deployment
from mstar.distributed.parallel import ALONE
from mstar.engine.download import fetch
from mstar.errors import StartupError
from mstar.worker import memory
from mstar.worker.cuda_graph import capture
from mstar.worker.cuda_graph.sizes import CaptureSizes, choose, decode_sizes, prefill_sizes
from mstar.worker.loader import load_rank
from tests.config.test_layouts import deploy
from tests.support.checkpoints import VOCAB, write_tiny_decoder
from tests.worker.test_graphs import FLASHINFER, SHAPES, forced_logprobs, relative_error

GIB = 1 << 30
LIGHT, HEAVY = CaptureSizes([1, 2, 4], 0, 10, 1), CaptureSizes([1, 2, 4], 0, 25, 1)


def test_the_largest_bucket_is_the_largest_step():
    assert decode_sizes(20) == [1, 2, 4, 8, 16, 20]
    assert (decode_sizes(9000)[-1], prefill_sizes(100)) == (512, [16, 32, 64, 96, 100])


@pytest.mark.parametrize(
    ("spare", "counts"),
    [(-5, [0, 0]), (11, [0, 1]), (47, [0, 3]), (48, [1, 2]), (69, [1, 3]), (146, [3, 3])],
)
def test_the_cheapest_buckets_of_any_node_come_first(spare, counts):
    assert choose([HEAVY, LIGHT], 1000 + spare, eager_bytes=1000) == counts


def test_a_choice_leaves_room_for_the_eager_step_and_for_no_further_bucket():
    draw = random.Random(0)
    for _ in range(300):
        candidates = [
            CaptureSizes(decode_sizes(draw.randint(1, 99)), *draw.choices(range(50), k=3))
            for _ in range(4)
        ]
        room = draw.randint(100, 9000)
        chosen = list(zip(candidates, choose(candidates, room, 100), strict=True))
        left = room - 100 - sum(candidate.cost(count) for candidate, count in chosen)
        assert left >= 0
        for candidate, count in chosen:
            assert (
                count == len(candidate.sizes)
                or candidate.cost(count + 1) - candidate.cost(count) > left
            )


@pytest.fixture
def card(monkeypatch):
    """An 80 GiB card of which this worker holds 10 and another 20."""
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (50 * GIB, 80 * GIB))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 10 * GIB)
    return torch.device("cuda")


@pytest.mark.parametrize(("fraction", "room"), [(None, 50), (0.25, 10), (1.0, 50)])
def test_the_room_is_within_the_fraction_and_within_what_is_free(card, fraction, room):
    config = parse_config({"model": "llama", "gpu_memory_fraction": fraction})
    assert memory.room_on_gpu(config, card) == room * GIB


@pytest.mark.parametrize(("fraction", "budget"), [(0.15, 1), (0.25, 7.5), (0.5, 24)])
def test_caches_are_sized_within_the_fraction(tmp_path, card, fraction, budget):
    deployment = deploy(tmp_path, "llama", gpu_memory_fraction=fraction)
    assert memory._memory_budget(deployment, 0, card) == pytest.approx(budget * GIB)


def test_a_worker_beyond_its_fraction_does_not_start(card):
    config = parse_config({"model": "llama", "gpu_memory_fraction": 0.1})
    with pytest.raises(StartupError, match=r"needs 10\.00 GiB.*allows 8\.00; raise it"):
        memory.room_on_gpu(config, card)


@torch.inference_mode()
def test_a_worker_short_of_room_captures_its_smaller_buckets(tmp_path, monkeypatch, caplog):
    """The warm-ups run for real; only the card's counters and the captures are stand-ins."""
    deployment, cpu = deploy(tmp_path, "llama", device="cpu"), torch.device("cpu")
    loaded = load_rank(deployment, 0, tmp_path, print)
    steps, captured = loaded.runner._autoregressive["LLM"], []
    monkeypatch.setattr(steps, "capture", lambda *sizes: captured.extend(sizes))
    for counter in ("reset_peak_memory_stats", "memory_allocated", "max_memory_allocated"):
        monkeypatch.setattr(torch.cuda, counter, lambda device: 0)
    monkeypatch.setattr(capture, "room_on_gpu", lambda *_: GIB + (100 << 20))
    steps.capturable = True
    llm = capture.NodeRunners(
        loaded.runner._generic["LLM"], steps, loaded.limits["LLM"], ALONE.whole
    )
    nodes = {"LLM": llm, "encoder": llm._replace(autoregressive=None)}
    capture.capture_graphs(nodes, deployment.config, 64, cpu, print)
    assert captured == [[], [16, 32, 64, 96]]
    assert "the larger steps of 'LLM' run eagerly" in caplog.text


def texts_and_logprobs(folder):
    reference, ids = write_tiny_decoder(folder, "llama", head_dim=128), random.Random(0)
    texts = [[ids.choices(range(VOCAB), k=count) for count in shape] for shape in SHAPES]
    exact = [reference(torch.tensor([p + f])).logits[0, len(p) - 1 :] for p, f in texts]
    return texts, torch.cat(exact)


def held_by_others():
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved()


@pytest.mark.gpu
def test_a_small_fraction_leaves_buckets_out_and_keeps_the_answers(tmp_path, capsys):
    texts, exact = texts_and_logprobs(tmp_path)
    keys = {"resources": {"attn": FLASHINFER, "kv_cache": {"max_num_pages": 128}}}
    full, _ = forced_logprobs(tmp_path, texts, **keys)
    [(taken, wanted)] = re.findall(r"capturing (\d+) of the (\d+)", capsys.readouterr().out)
    assert taken == wanted

    def tight():
        allowed = held_by_others() + (256 << 20)
        return allowed, keys | {"gpu_memory_fraction": allowed / torch.cuda.mem_get_info()[1]}

    partial, replays = forced_logprobs(tmp_path, texts, **tight()[1])
    [(taken, wanted)] = re.findall(r"capturing (\d+) of the (\d+)", capsys.readouterr().out)
    assert 0 < int(taken) < int(wanted)
    assert replays > 0
    assert relative_error(partial, exact).mean() < 1.25 * relative_error(full, exact).mean()

    allowed, limited = tight()
    config = parse_config({"model": "llama", "max_concurrent_requests": 16} | limited)
    with torch.inference_mode():
        loaded = load_rank(Deployment(config, fetch(str(tmp_path), None)), 0, tmp_path, print)
    assert torch.cuda.memory_reserved(loaded.device) <= allowed
