"""Finding what must not be translated, and putting marks back."""

import random

import numpy as np
import pytest

from xlm.segments.projection import Mark, place_marks
from xlm.segments.verbatim import find_spans, rewritten_kinds


@pytest.mark.parametrize(
    ("text", "spans"),
    [
        ("See (https://a.org/b_(c)), or a.org/x.", ["https://a.org/b_(c)", "a.org/x"]),
        ("见https://a.org/wiki/中国。或www.b.cn了解", ["https://a.org/wiki/中国", "www.b.cn"]),
        ("Write to a.b@c.org.", ["a.b@c.org"]),
        ("In 2019 20 people paid $5, 7% or 1 000 000.", ["2019", "20", "$5", "7%", "1 000 000"]),
        ("The 3rd mp3 at 2:30", ["3", "mp3", "2:30"]),
        ("100%sure, %s and %.2f", ["100%", "%s", "%.2f"]),
        ("a < b and c > d <i>x</i><br/>", ["<i>", "</i>", "<br/>"]),
        ("ma`ay ka`a `code here`", ["`code here`"]),
        ("It's e.g. well-known. I'm #1", ["1"]),
        ("3) Go - now", ["3)"]),
        ("%zu of %c, %dms or %off", ["%zu", "%c", "%dms"]),
        (
            "{user name} has {n, plural, one {# {x}} other {#}}.",
            ["{user name}", "{n, plural, one {# {x}} other {#}}"],
        ),
        ("550e8400-e29b-41d4, max_len or B52-like", ["550e8400-e29b-41d4", "max_len", "B52"]),
        ("a.de, bbc.co.uk, my_a.yaml. It ends.Then", ["a.de", "bbc.co.uk", "my_a.yaml"]),
        (r"Open C:\Users\a.txt, ~/b/c or and/or/not.", [r"C:\Users\a.txt", "~/b/c"]),
        ("Tom &amp; Mary & Co; &#39;", ["&amp;", "&#39;"]),
    ],
)
def test_spans(text, spans):
    assert [span.written for span in find_spans(text)] == spans


@pytest.mark.parametrize(
    "unit", ["a.", "a-", "<a ", "<a b", "1 ", "{", "{n,plural,", "`", "http://(", " ", "a@"]
)
def test_a_long_line_takes_no_quadratic_time(unit):
    text = unit * 50_000  # which would take minutes
    assert all(text[span.start : span.end] == span.written for span in find_spans(text))


def test_a_kind_is_rewritten_if_most_of_several_references_do_so():
    pairs = [("1,000 or 5", "1.000 oder 5"), ("2,500,000 #ab", "2.500.000 #cd"), ("3,000", "3,000")]
    assert rewritten_kinds(pairs) == ["0,0"]
    assert rewritten_kinds(pairs[:2]) == []


def marks_at(*places):
    return [Mark(text, position, True, True) for text, position in places]


def test_tags_follow_their_words():
    reversed_links = np.eye(4)[::-1]
    assert place_marks(marks_at(("<b>", 0), ("</b>", 1)), reversed_links) == [3, 4]
    assert place_marks(marks_at(("<b>", 1), ("😀", 2), ("</b>", 3)), np.eye(4)) == [1, 2, 3]


def test_marks_keep_their_order():
    rng = np.random.default_rng(0)
    texts = ["<a>", "<b>", "</b>", "<br/>", "</a>", "</c>", "<i>", "</i>"]
    for seed in range(50):
        positions = sorted(random.Random(seed).choices(range(7), k=len(texts)))
        places = place_marks(marks_at(*zip(texts, positions, strict=True)), rng.random((5, 6)))
        assert places == sorted(places)
        assert set(places) <= set(range(6))
