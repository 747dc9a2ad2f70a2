"""Any message that the types allow arrives as it was sent."""

import os
import typing

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from mstar.transport import messages as wire
from mstar.transport.arena import create_segment
from mstar.transport.codec import INLINE_BYTES, Codec, Frame
from tests.support.properties import examples, plain_data, values_of

DTYPES = st.sampled_from(["?", "u1", "i2", "i4", "i8", "u8", "f2", "f4", "f8"])


@pytest.fixture(scope="module")
def codecs():
    segments = {rank: create_segment() for rank in (0, 1)}
    pair = [Codec(rank, segments, np.asarray, lambda array: array) for rank in segments]
    yield pair
    for codec, descriptor in zip(pair, segments.values(), strict=True):
        codec.close()
        os.close(descriptor)


def carried(codecs, *messages):
    """Then the reader acknowledges, which must leave the sender's arena empty."""
    sender, reader = codecs
    frame = reader.decode(sender.encode(Frame(0, list(messages), []), 1))
    sender.decode(reader.encode(Frame(1, [], list(reader.pulled.pop(0, ()))), 0))
    assert sender.offered_bytes == 0
    return frame.messages


@pytest.mark.parametrize(
    "kind", typing.get_args(wire.Message | wire.Operation), ids=lambda kind: kind.__name__
)
def test_every_kind_of_message_arrives_equal(codecs, kind):
    @examples(8)
    @given(values_of(kind))
    def check(value):
        message = wire.Submit(1, [value]) if isinstance(value, wire.Operation) else value
        assert carried(codecs, message, message) == [message, message]

    check()


@st.composite
def any_array(draw):
    """Of any layout, and small or about as large as may go inline."""
    shape = draw(arrays.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=3))
    array = draw(arrays.arrays(draw(DTYPES), shape))
    if array.size and draw(st.booleans()):
        array = np.resize(array, INLINE_BYTES // array.itemsize + draw(st.integers(-1, 2)))
    views = [array, array.T] + ([array[::-1], array[::2]] if array.ndim else [])
    return draw(st.sampled_from(views))


@examples(60)
@given(st.lists(any_array(), min_size=1, max_size=3))
def test_arrays_arrive_bit_for_bit_and_free_their_blocks(codecs, sent):
    [arrived] = carried(codecs, wire.Items(1, 2, 0, [{"inside": array} for array in sent]))
    for array, item in zip(sent, arrived.items, strict=True):
        copy = item["inside"]
        assert (copy.dtype, copy.shape, copy.tobytes()) == (
            array.dtype,
            array.shape,
            array.tobytes(),
        )
        assert copy.flags.writeable


@examples(60)
@given(st.sampled_from(["stream", "index", "items", "logprobs", "end"]), plain_data(), any_array())
def test_a_field_of_the_wrong_type_fails_its_request_alone(codecs, name, value, array):
    fields = {"request": 2, "stream": 1, "index": 0, "items": [array], name: value}
    around = wire.Cancel(1), wire.Cancel(3)
    before, middle, after = carried(codecs, around[0], wire.Items(**fields), around[1])
    assert (before, after, middle.request) == (*around, 2)
    assert isinstance(middle, wire.Items) or middle.status == 500
