import time

import pytest

from mstar.graph import BadRequest, Voices, split_sentences
from mstar.graph.speech import split_passages


@pytest.mark.parametrize(
    ("text", "limit", "pieces"),
    [
        ("", 50, []),
        ("One.  Two?\nThree", 50, ["One.", "Two?", "Three"]),
        (
            'Dr. J. Smith paid 3.50. "Why?" I ask.',
            50,
            ["Dr. J. Smith paid 3.50.", '"Why?"', "I ask."],
        ),
        ("你好。再见！", 50, ["你好。", "再见！"]),
        ("first, then the second part", 16, ["first,", "then the second", "part"]),
        ("x" * 10, 4, ["xxxx", "xxxx", "xx"]),
    ],
)
def test_text_is_cut_where_a_speaker_would_pause(text, limit, pieces):
    assert split_sentences(text, limit) == pieces


def test_passages_join_whole_sentences():
    text = "Title\n\nOne. Two. Three is longer. Four."
    assert split_passages(text, 18) == ["Title", "One. Two.", "Three is longer.", "Four."]
    assert split_passages("你好。再见！", 18) == ["你好。再见！"]


def test_openai_voice_names_map_to_the_models():
    voices = Voices(["tara", "leo"], "tara", {"onyx": "leo", "nova": "absent"})
    asked = [None, "leo", "onyx", "nova", "alloy"]
    assert [voices.resolve(name) for name in asked] == ["tara", "leo", "leo", "tara", "tara"]
    with pytest.raises(BadRequest, match="tara"):
        voices.resolve("tarra")


@pytest.mark.parametrize("unit", [".", "?!", "…", '."', "。", "\n ", "Dr. ", ", "])
def test_a_long_run_of_marks_is_split_in_linear_time(unit):
    text, start = unit * (50_000 // len(unit)) + "x", time.thread_time()
    assert "".join(split_sentences(text, 300)).replace(" ", "") == "".join(text.split())
    assert time.thread_time() - start < 1
