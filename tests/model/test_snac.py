import random
from types import SimpleNamespace

import pytest
import torch

from mstar.errors import StartupError
from mstar.model.orpheus.config import SnacConfig
from mstar.scheduler.state import WindowReader
from mstar.transport import messages as wire
from tests.support.snac import SNAC_24KHZ, Codec


class Rows(SimpleNamespace):
    def __getitem__(self, name):
        return self.windows

    def replay(self, function, *inputs):
        return function(self, *inputs)


def random_tokens(count):
    draw = random.Random(count)
    return [128266 + 4096 * (place % 7) + draw.randrange(4096) for place in range(count)]


def stream(decoder, chunk_frames, utterances):
    """Each utterance's chunks. Row n joins the batch at step n, and has the seed n."""
    stride = 7 * chunk_frames
    readers = [WindowReader(wire.Feed(0, stride + 35, stride, True)) for _ in utterances]
    for reader, tokens in zip(readers, utterances, strict=True):
        reader.push(wire.Items(0, 0, 0, tokens, None, wire.End("stop")))
    chunks, clock = [[] for _ in utterances], 0
    while any(reader.has_window for reader in readers):
        rows = [n for n, reader in enumerate(readers) if n <= clock and reader.has_window]
        batch = Rows(
            windows=[readers[n].take() for n in rows], steps=[clock - n for n in rows], seeds=rows
        )
        for n, item in zip(rows, decoder.snac_chunk(batch).items, strict=True):
            chunks[n] += [] if item is None else [item]
        clock += 1
    return chunks


def assert_streams_as_whole(codec, chunk_frames, utterances):
    streamed = stream(codec.load(chunk_frames), chunk_frames, utterances)
    for seed, (tokens, chunks) in enumerate(zip(utterances, streamed, strict=True)):
        whole = codec.decode(tokens, seed)
        assert len(whole) == len(tokens) // 7 * 2048
        torch.testing.assert_close(torch.cat([whole[:0], *chunks]), whole, rtol=0, atol=1e-5)
        # Neither silence nor clipping, which would hide a mistake.
        assert not len(whole) or (whole.std() > 0.02 and whole.abs().median() < 0.9)


@pytest.fixture(scope="module")
def codec(tmp_path_factory):
    return Codec(tmp_path_factory.mktemp("snac"), encoder_dim=2, decoder_dim=64)


@pytest.mark.parametrize("chunk_frames", [1, 2, 4, 7])
def test_streaming_equals_whole_decoding(codec, chunk_frames):
    lengths = (0, 3, 7, 14, 27, 28, 34, 35, 49, 56, 150)
    assert_streams_as_whole(codec, chunk_frames, list(map(random_tokens, lengths)))


def test_at_the_published_size(tmp_path):
    assert_streams_as_whole(Codec(tmp_path), 4, [random_tokens(77)])


def test_the_first_and_last_codes_are_codes_like_any_other(codec):
    ends = [128266 + 4096 * place + code for code in (0, 4095, 0) for place in range(7)]
    assert_streams_as_whole(codec, 4, [ends])


def test_the_noise_is_normal_and_follows_the_seed(codec):
    noise = codec.load(4).noise(torch.tensor([[1, -5], [99_999, -5]]), 3, 2048, 9)
    assert (noise.mean(), noise.std()) == pytest.approx((0, 1), abs=0.03)
    assert abs(torch.corrcoef(noise)[0, 1]) < 0.03
    assert (codec.decode(random_tokens(7), 1) - codec.decode(random_tokens(7), 2)).std() > 1e-3


def test_another_design_of_snac_is_refused():
    with pytest.raises(StartupError, match="snac_24khz"):
        SnacConfig(**SNAC_24KHZ | {"vq_strides": [8, 4, 2, 1]})
