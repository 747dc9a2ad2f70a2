import pytest

from mstar.engine.outputs.detokenizer import Detokenizer
from mstar.graph import Checkpoint, Tokenizer


@pytest.fixture(scope="module")
def tokenizer(tiny_llama):
    return Tokenizer(Checkpoint(tiny_llama[0]))


def pieces(tokenizer, ids, stops=()):
    detokenizer, out = Detokenizer(tokenizer, list(stops)), []
    for token in ids:
        out.append(detokenizer.push(token))
        if detokenizer.stopped:
            break
    return [*out, detokenizer.finish()]


def test_characters_split_across_tokens_come_out_whole(tokenizer):
    text = "naïve 日本語 🙂"
    assert [piece for piece in pieces(tokenizer, tokenizer.encode(text)) if piece] == list(text)


def test_a_character_cut_short_is_as_in_the_whole_decode(tokenizer):
    ids = tokenizer.encode("a🙂")[:-1]
    assert "".join(pieces(tokenizer, ids)) == tokenizer.decode(ids) == "a\ufffd"


@pytest.mark.parametrize(
    ("stops", "expected"),
    [(["END"], "one EN two "), (["two", "EN"], "one "), (["four"], "one EN two END fou")],
)
def test_text_is_cut_before_the_first_stop_string(tokenizer, stops, expected):
    assert "".join(pieces(tokenizer, tokenizer.encode("one EN two END fou"), stops)) == expected
