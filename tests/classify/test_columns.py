import pytest

from tests.classify.test_classify import table
from tests.support import write
from xlm.classify.data import LabelFormat
from xlm.data.formats import ReadOptions
from xlm.data.reader import read_source
from xlm.data.sources import find_sources

REVIEWS = [("A dog runs.", "a"), ("We sing, loudly.", "b"), ("It rains.", "a"), ("Go on!", "a")]
ENTAILED = [(f"A man has {n} dogs.", f"He has {n} pets.", "ab"[n % 2]) for n in range(20)]
WITHOUT_HYPOTHESES = [(premise, label) for premise, _, label in ENTAILED]


def labelled_rows(path, columns=()):
    """Each row as it is read: one or two texts, and the label."""
    (source,) = find_sources([path], ReadOptions(columns=columns), [LabelFormat()])
    rows = []
    for block in read_source(source):
        rows += zip(*block.sides, block.payload, strict=True)
    return rows


@pytest.mark.parametrize(
    ("name", "header", "row", "columns"),
    [
        ("t.tsv", "id\ttext\tlabel\n", "7\t{0}\t{1}\n", ()),
        ("t.tsv", "Sentiment\tReview\n", "{1}\t{0}\n", ()),
        ("t.tsv", "", "{0}\t{1}\n", ()),
        ("t.txt", "", "{1}\t{0}\n", ()),
        ("t.csv", "title,text,topic,label\n", 'A title,"{0}",news,{1}\n', ()),
        ("t.csv", "Tweet;Class\n", "{0};{1}\n", ()),
        ("t.csv", "x,y,z\n", '{1},Other words,"{0}"\n', ("z", "x")),
        ("t.csv", "v1,v2\n", '{1},"{0}"\n', ()),
        ("t.csv", "tweet,label,label_text\n", '"{0}",{1},kind {1}\n', ()),
        ("t.tsv", "gold_label\tsentence1_parse\tsentence1\tlabel1\n", "{1}\t( {0} )\t{0}\tc\n", ()),
        ("t.jsonl", "", '{{"idx": 3, "sentence": "{0}", "label": "{1}"}}\n', ()),
    ],
)
def test_the_text_and_the_label_are_found(name, header, row, columns):
    path = write(name, header + "".join(row.format(text, label) for text, label in REVIEWS))
    assert labelled_rows(path, columns) == REVIEWS


@pytest.mark.parametrize(
    "header",
    [
        ("premise", "hypo"),
        ("sentence1", "b"),
        ("question", "reply"),
        ("query", "passage"),
        ("text", "text_pair"),
    ],
)
def test_half_a_pairs_name_brings_the_other_half(header):
    assert labelled_rows(table("a.tsv", ENTAILED, (*header, "label"))) == ENTAILED


@pytest.mark.parametrize(
    "header", ["question explanation label", "tweet remark label", "tweet target stance"]
)
def test_a_named_text_stays_alone(header):
    assert labelled_rows(table("a.tsv", ENTAILED, header.split())) == WITHOUT_HYPOTHESES


def test_a_short_hypothesis_and_a_text_that_looks_like_an_id():
    rows = [(text, f"{n} pets", label) for n, (text, label) in enumerate(WITHOUT_HYPOTHESES)]
    assert labelled_rows(table("a.tsv", rows, ("premise", "hypo", "label"))) == rows
    rows = [(f"C{'CO'[n % 2] * n}(=O)C1", "ab"[n % 2]) for n in range(20)]
    assert labelled_rows(table("b.tsv", rows)) == rows


def test_a_first_row_with_a_rare_label_is_no_header():
    rows = [("It was so so.", "neither good nor bad"), *WITHOUT_HYPOTHESES]
    assert labelled_rows(table("a.tsv", rows, None)) == rows


@pytest.mark.parametrize("wide_rows", [3, 17])
def test_rows_with_more_annotators_have_their_label_last(wide_rows):
    """As in GLUE's SNLI, whose header has one annotator where some rows have five."""
    header = "index captionID pairID sentence1_binary_parse sentence2_binary_parse sentence1_parse"
    header += " sentence2_parse sentence1 sentence2 label1 gold_label"
    rows = []
    for number, (premise, hypothesis, label) in enumerate(ENTAILED):
        ids = [str(number), f"{number}.jpg#1", f"{number}.jpg#1r"]
        parses = [f"( {premise} )"] * 4
        votes = ["b", "a", "a", "b", "a"] if number < wide_rows else ["b"]
        rows.append([*ids, *parses, premise, hypothesis, *votes, label])
    assert labelled_rows(table("a.tsv", rows, header.split())) == ENTAILED


def test_a_header_of_whole_phrases_is_no_class():
    rows = [(text, {"a": "yes", "b": "no"}[label]) for text, _, label in ENTAILED]
    lines = [("Customer comment (free text)", "Is it positive?"), *rows]
    assert labelled_rows(write("a.csv", "\n".join(map(",".join, lines)))) == rows
