import mmap
import os
import time

import numpy as np
import pytest

from mstar.transport import messages as wire
from mstar.transport.arena import Arena, create_segment
from mstar.transport.buffers import BufferPool
from mstar.transport.codec import INLINE_BYTES, BFloat16, Codec
from mstar.transport.mailbox import Mailbox
from mstar.transport.streams import StreamReceiver


def only_bfloat16(value):
    if not isinstance(value, BFloat16):
        raise TypeError("not an array")
    return value


@pytest.fixture
def pair(tmp_path):
    segments = {rank: create_segment() for rank in (0, 1)}
    codecs = [Codec(rank, segments, only_bfloat16, lambda array: array) for rank in segments]
    mailboxes = [Mailbox(tmp_path, rank, codec) for rank, codec in enumerate(codecs)]
    yield mailboxes
    for mailbox, descriptor in zip(mailboxes, segments.values(), strict=True):
        mailbox.close()
        os.close(descriptor)


def received(mailbox):
    mailbox.wait()
    return [message for _, message in mailbox.receive()]


@pytest.mark.parametrize(
    "array",
    [np.float32(3).reshape(()) * np.ones(()), np.zeros((0, 3)), np.eye(3, dtype=bool)[:, ::2]],
    ids=["no dimensions", "empty", "strided"],
)
def test_small_arrays_travel_inline(pair, array):
    sender, receiver = pair
    sender.post(1, wire.Deliver(0, 0, {"nested": [np.asarray(array)]}))
    sender.flush()
    assert sender.arena_bytes == 0
    np.testing.assert_array_equal(received(receiver)[0].data["nested"][0], array, strict=True)


def test_a_large_array_is_offered_pulled_and_acknowledged(pair):
    sender, receiver = pair
    bits = np.full(INLINE_BYTES, 0x3FC0, np.int16)
    sender.post(1, wire.Deliver(0, 0, BFloat16(bits)))
    sender.flush()
    assert sender.arena_bytes == bits.nbytes
    assert set(received(receiver)[0].data.to_float32()) == {1.5}
    receiver.flush()
    assert (received(sender), sender.arena_bytes) == ([], 0)


def test_a_message_that_cannot_be_encoded_spares_the_rest_of_its_frame(pair):
    sender, receiver = pair
    bad = wire.Deliver(0, 0, [np.zeros(INLINE_BYTES), object()])
    for message in (bad, wire.Cancel(7)):
        sender.post(1, message)
    assert [message for message, _ in sender.flush()] == [bad]
    assert (received(receiver), sender.arena_bytes) == ([wire.Cancel(7)], 0)


def test_the_arena_reuses_gaps_and_reports_when_full():
    arena, block = Arena(mmap.mmap(-1, 3 * 4096)), memoryview(bytes(4000))
    assert [arena.offer(block) for _ in range(4)] == [0, 4096, 8192, None]
    arena.release(4096)
    assert [arena.offer(memoryview(bytes(5000))), arena.offer(block)] == [None, 4096]


def test_an_inlet_restores_order_and_drops_what_follows_the_end():
    receiver, end = StreamReceiver(), wire.End("stop")
    arrivals = [(2, ["c"], end), (3, ["late"], None), (0, ["a", "b"], None)]
    read = [
        item
        for index, items, ending in arrivals
        for accepted in receiver.accept(wire.Items(0, 0, index, items, None, ending))
        for item in accepted.items
    ]
    assert read == ["a", "b", "c"]


def test_a_buffer_is_reused_only_when_no_view_of_it_is_left():
    buffers = BufferPool()
    view = buffers.acquire(1 << 20).view(np.int16).reshape(2, -1)[0]
    address, other = view.ctypes.data, buffers.acquire(1 << 20)
    assert other.ctypes.data != address
    del view
    assert buffers.acquire(1 << 20).ctypes.data == address


@pytest.mark.alone
def test_64_mib_cross_in_at_most_three_times_a_memory_copy(pair):
    sender, receiver = pair
    array = np.arange(16 << 20, dtype=np.int32)
    target, copies, crossings = array.copy(), [], []
    # Noise only ever adds time, so the best of each counts, and a busy machine gets more tries.
    while len(copies) < 10 or (min(crossings) > 3 * min(copies) and len(copies) < 200):
        started = time.perf_counter()
        np.copyto(target, array)
        copied = time.perf_counter()
        sender.post(1, wire.Deliver(0, 0, array))
        sender.flush()
        [message] = received(receiver)
        crossings.append(time.perf_counter() - copied)
        copies.append(copied - started)
        assert np.array_equal(message.data, array)
        del message
        receiver.flush()
        received(sender)
    print(f"copy {min(copies) * 1e3:.1f} ms, SHM {min(crossings) * 1e3:.1f} ms")
    assert min(crossings) <= 3 * min(copies)
