"""Files with a verse a line, in which `<range>` marks a verse that the line above includes."""

import pytest

from tests.support import read_rows, write

VERSES = [
    ("In the beginning.", "Am Anfang."),
    ("It was dark.", "Es war dunkel, und Licht kam."),
    ("Light came.", "<range>"),
    ("He saw it, named it and rested.", "Er sah es."),
    ("<range>", "Er nannte es und ruhte."),
    ("<range>", "<range>"),
    ("The end.", "Das Ende."),
]
JOINED = [
    ("In the beginning.", "Am Anfang."),
    ("It was dark. Light came.", "Es war dunkel, und Licht kam."),
    ("He saw it, named it and rested.", "Er sah es. Er nannte es und ruhte."),
    ("The end.", "Das Ende."),
]


def aligned(verses):
    english, german = zip(*verses, strict=True)
    return write("a.en", "\n".join(english) + "\n"), write("a.de", "\n".join(german) + "\n")


def table(verses):
    return ["en,de=" + write("a.tsv", "".join(f"{en}\t{de}\n" for en, de in verses))]


@pytest.mark.parametrize("files", [aligned, table])
def test_a_range_is_joined_on_all_sides(files):
    assert read_rows(*files(VERSES)) == JOINED


@pytest.mark.parametrize("files", [aligned, table])
@pytest.mark.parametrize("gap", ["", "NULL"])
def test_a_side_that_lacks_a_verse_of_the_range_is_no_translation_of_it(files, gap):
    verses = [*JOINED, (gap, "Es war dunkel, und Licht kam."), ("Light came.", "<range>")]
    assert read_rows(*files(verses)) == [*JOINED, ("", "Es war dunkel, und Licht kam.")]


def test_plain_text_has_no_range_marks():
    path = write("a.txt", "<range>\nOne.\n<range>\r\n <range>\nThe <range> tag.\n<range>")
    assert read_rows(path) == [("One.",), ("The <range> tag.",)]


def test_clean_writes_whole_ranges(cli):
    assert cli("clean", *aligned(VERSES), "--output", "out")[0] == 0
    assert read_rows("out/clean.en", "out/clean.de") == JOINED
