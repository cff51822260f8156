import csv
import io
import json
import random

import pytest

import xlm
from tests.support import read_rows, write
from xlm.data.blocks import Findings

PAIRS = [
    ("Hello, world.", "Hallo, Welt."),
    ('He said "no".', 'Er sagte "nein".'),
    ("Wait; then go.", "Warte; dann geh."),
    ("It costs 3 euros.", "Es kostet 3 Euro."),
    ("Good night!", "Gute Nacht!"),
]


def raw(rows, delimiter="\t"):
    return "".join(delimiter.join(map(str, row)) + "\n" for row in rows)


def spreadsheet(rows, delimiter=",", **style):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, **style).writerows(rows)
    return text.getvalue()


def json_lines(make):
    return "".join(json.dumps(make(en, de)) + "\n" for en, de in PAIRS)


SWAPPED = [pair[::-1] for pair in PAIRS]
FORMS = {
    "raw.tsv": raw(PAIRS),
    "quoted.tsv": spreadsheet(PAIRS, "\t"),
    "all quoted.tsv": spreadsheet(PAIRS, "\t", quoting=csv.QUOTE_ALL),
    "commas.csv": spreadsheet(PAIRS),
    "semicolons.csv": spreadsheet(PAIRS, ";"),
    "excel hint.csv": "sep=;\n" + spreadsheet(PAIRS, ";"),
    "tabs.csv": raw(PAIRS),
    "bars.txt": raw(PAIRS, " ||| "),
    "header.tsv": raw([("source", "target"), *PAIRS]),
    "header of codes.csv": spreadsheet([("de", "en"), *SWAPPED]),
    "header of names.tsv": raw([("German", "English"), *SWAPPED]),
    "repeated header.tsv": raw([("en", "de"), *PAIRS[:2], ("en", "de"), *PAIRS[2:]]),
    "title.tsv": raw([("My corpus",), (), *PAIRS]),
    "title and header.csv": spreadsheet([("My corpus", ""), ("", ""), ("en", "de"), *PAIRS]),
    "empty columns.csv": spreadsheet([(*pair, "", "") for pair in PAIRS]),
    "credit.tsv": raw([(*pair, "CC-BY 2.0 (France) Attribution: tatoeba.org") for pair in PAIRS]),
    "ids.tsv": raw([(n, en, n + 9, de) for n, (en, de) in enumerate(PAIRS)]),
    "pandas.csv": spreadsheet([("", "foo", "bar"), *((n, *p) for n, p in enumerate(PAIRS))]),
    "fields.jsonl": json_lines(lambda en, de: {"id": 1, "de": de, "en": en}),
    "roles.jsonl": json_lines(lambda en, de: {"target": de, "source": en}),
    "nested.jsonl": json_lines(lambda en, de: {"translation": {"de": de, "en": en}}),
    "alike.jsonl": json_lines(lambda en, de: {"target": {"text": de}, "source": {"text": en}}),
    "shadowed.jsonl": json_lines(lambda en, de: {"en": en, "de": de, "image": {"en": "A cat."}}),
    "locales.csv": spreadsheet(
        [("source_lang", "target_lang", "source_text", "target_text")]
        + [("en-US", "de-DE", *pair) for pair in PAIRS]
    ),
    "lettered ids.tsv": raw([(f"e{n}", en, f"d-{n}", de) for n, (en, de) in enumerate(PAIRS)]),
    "long names.csv": spreadsheet(
        [("German words/sentences", "English words/sentences"), *SWAPPED]
    ),
    "r.tsv": raw([("de", "en"), *((n, *pair) for n, pair in enumerate(SWAPPED))]),
    "lists.jsonl": json_lines(lambda en, de: [en, de]),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_pairs(name):
    findings = Findings()
    assert read_rows("en,de=" + write(name, FORMS[name]), findings=findings) == PAIRS
    assert not findings.dropped


@pytest.mark.parametrize("delimiter", ["\t", ";"])
def test_prose_with_unbalanced_quotes_keeps_every_pair(delimiter):
    prose = [('"Stop', '"Halt'), ("a", "b"), ('now"', "jetzt"), ('"Yes."', '"Ja."'), ("c", 'd"')]
    assert read_rows(write("prose.csv", raw(prose, delimiter))) == prose


def test_a_raw_quote_swallows_no_rows_of_a_csv():
    prose = [('"I will go.', "Ich gehe."), *[("Yes.", "Ja.")] * 3, ('He left."', "Er ging.")]
    assert read_rows(write("prose.csv", raw(prose, ","))) == prose


@pytest.mark.parametrize("delimiter", [",", ";"])
@pytest.mark.parametrize("sides", [1, 2])
@pytest.mark.parametrize("cell", ['Good, ok.\nSo; "good".', "def f():\n" + "\tx = y\n" * 70])
def test_cells_of_several_lines_stay_whole(delimiter, sides, cell):
    rows = [("Some text.", cell)[-sides:]] * 3
    path, findings = write("a.csv", spreadsheet(rows, delimiter)), Findings()
    assert read_rows(path, lines="document") == rows
    joined = [tuple(" ".join(each.split()) for each in row) for row in rows]
    assert read_rows(path, findings=findings) == joined
    assert "line breaks in cells, as on line 1" in findings.notes[0][1]


def test_quotes_around_a_whole_sentence_are_kept_in_a_raw_file():
    prose = [*PAIRS[3:], ('"Run!"', '"Lauf!"')]
    assert read_rows(write("prose.tsv", raw(prose))) == prose


@pytest.mark.parametrize("delimiter", ["\t", ";", ","])
def test_a_line_break_in_a_cell_becomes_a_space(delimiter):
    text = spreadsheet([*PAIRS, ("Two\nlines.", "Zwei Zeilen."), *PAIRS], delimiter)
    assert read_rows(write("a.csv", text)) == [*PAIRS, ("Two lines.", "Zwei Zeilen."), *PAIRS]


@pytest.mark.parametrize("seed", range(30))
def test_whatever_a_spreadsheet_writes_is_read_back(seed):
    rng = random.Random(seed)
    words = ["cat", "Hund", "ja,", "so;", '"', '"hi"', "it's", "é"]
    rows = [tuple(" ".join(rng.choices(words, k=4)) + "." for _ in "ab") for _ in range(30)]
    quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    assert read_rows(write("a.csv", spreadsheet(rows, rng.choice("\t,;"), quoting=quoting))) == rows
    assert read_rows(write("a.tsv", raw(rows))) == rows


def test_a_first_pair_that_looks_like_codes_is_no_header():
    rows = [("No", "So"), *PAIRS]
    assert read_rows(write("a.tsv", raw(rows))) == rows


def test_columns_by_name_or_number():
    path = write("a.csv", spreadsheet([("note", "B", "A"), *(("x", de, en) for en, de in PAIRS)]))
    assert read_rows(path, columns=("a", "B")) == PAIRS
    assert read_rows(path, columns=("3,2",))[-5:] == PAIRS
    assert read_rows("en=" + path, columns=("A",)) == [(en,) for en, _ in PAIRS]
    with pytest.raises(xlm.DataError, match="--columns 4"):
        read_rows(path, columns=("1", "4"))


def test_one_column_of_text():
    texts = [(en,) for en, _ in PAIRS]
    assert read_rows(write("a.jsonl", json_lines(lambda en, de: {"url": de, "text": en}))) == texts
    assert read_rows(write("a.csv", spreadsheet([("text",), *texts]))) == texts
    with pytest.raises(xlm.DataError, match="Pick with --columns"):
        read_rows("en=" + write("a.tsv", raw(PAIRS)))


@pytest.mark.parametrize(("padding", "its_own"), [((), ()), (("",), ("",)), (("",), ())])
def test_a_tab_in_a_sentence_makes_a_bad_row_and_not_a_cut_one(padding, its_own):
    sound = [pair + padding for pair in PAIRS]
    findings = Findings()
    path = write(
        "a.tsv", raw([*sound, ("In a fountain.", "In einer \tFontäne.", *its_own), *sound])
    )
    assert read_rows(path, findings=findings) == PAIRS * 2
    report = "\n".join(findings.describe("a.tsv", [path]))
    assert "dropped 1" in report
    assert "a.tsv, line 6: 'In a fountain." in report


def test_bad_json_rows_are_counted():
    findings = Findings()
    bad = '{"en": "cut\n{"en": "a"}\n{"en": "a", "de": "\\ud800"}\n'
    path = write("a.jsonl", FORMS["fields.jsonl"] * 2 + bad)
    assert read_rows("en,de=" + path, findings=findings) == PAIRS * 2
    assert sum(findings.dropped.values()) == 3


def test_many_bad_rows_stop_the_run():
    with pytest.raises(xlm.DataError, match="20 of the 120 rows read are bad, the first on line 6"):
        read_rows(write("a.tsv", raw([*PAIRS, ("no tab here",)] * 20)))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.tsv", "Plain text.\nMore text.\n", "1 column"),
        ("a.tsv", "en\tde\n", "header but no rows"),
        ("a.tsv", "", "empty"),
        ("a.json", json.dumps([{"en": "a", "de": "b"}], indent=1), "not JSON Lines"),
        ("a.json", json.dumps([en for en, _ in PAIRS]), "not JSON Lines"),
        (
            "a.json",
            json.dumps({"en": dict(enumerate("ab")), "de": dict(enumerate("cd"))}),
            "not JS",
        ),
        ("a.jsonl", '{"id": "a0", "messages": []}\n', "0 column"),
        ("a.tsv", raw([("en", "fr"), *PAIRS]), "(?s)no column for de.*1 en.*2 fr"),
    ],
)
def test_what_holds_no_pairs_is_named(name, content, message):
    with pytest.raises(xlm.DataError, match=message):
        read_rows("en,de=" + write(name, content))


def test_records_of_lists_are_pointed_to_templates():
    path = write("a.jsonl", '{"persona": ["I sing."], "turns": ["Hi.", "Hello."]}\n' * 2)
    with pytest.raises(xlm.DataError, match=r"among persona, turns.*--template"):
        read_rows(path)
