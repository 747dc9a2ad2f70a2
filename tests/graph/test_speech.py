import time

import pytest

from mstar.graph import BadRequest, Voices, split_sentences, strip_markdown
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


@pytest.mark.parametrize(
    "marked",
    [
        "Come on Jan. 5.|Climb Mt. Hood.|Meet at No. 5.|No.|See Fig. 2, etc. and go.",
        "Take vitamin C.|Doctors agree.|It is 5°C.|Snow falls.",
        "The U.S. Army left the U.S.|They came at 5 p.m. on Monday.|Acme Inc. sold it.",
    ],
)
def test_an_abbreviation_ends_a_sentence_only_where_a_reader_would(marked):
    assert split_sentences(marked.replace("|", " "), 100) == marked.split("|")


@pytest.mark.parametrize(
    ("markdown", "paragraphs"),
    [
        ("# Fruit\nWash **it** ~~now~~", ["Fruit.", "Wash it now"]),
        ("* figs\n  - [x] red\n\n3. Wash\n4) Cut!", ["figs.", "red.", "3. Wash.", "4. Cut!"]),
        ("| A | B |\n|---|:-:|\n| 1 | ✅ | 3 |", ["A, B.", "1, ✅, 3."]),
        ("Run `ls`:\n```sh\nls -l\n```", ["Run ls:", "ls -l."]),
        ("[a map](https://a.org), ![a cat](c.png), https://b.org", ["a map, a cat, b.org"]),
        ("2*3*4, 2 ** 3 and *so* on", ["2*3*4, 2 ** 3 and so on"]),
        (r"\(\frac{1}{2} \times \pi\) is $x$, for $5 or $6", ["1/2 × π is x, for $5 or $6"]),
        ("Done 👍🏽! I 👨\u200d👩\u200d👧 agree ❤️", ["Done! I agree"]),
        ("<laugh> a<br><b>b</b>", ["<laugh> a.", "b"]),
        ("6 *7 or 6 *8", ["6 *7 or 6 *8"]),
        ("**Half a pair", ["Half a pair"]),
        ("# 标题\n这是**重点：**内容", ["标题。", "这是重点：内容"]),
        ("42.", ["42."]),
        ("[Ann]: Hello", ["[Ann]: Hello"]),
        ("word " * 9 + "\nwrapped", ["word " * 9 + "wrapped"]),
        ("...\n\n---\n\n```\n```\n🎉", [""]),
    ],
)
def test_markdown_is_reduced_to_its_words(markdown, paragraphs):
    assert strip_markdown(markdown).split("\n\n") == paragraphs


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
