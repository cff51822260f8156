"""`generate`, `score` and `embed` read a table's texts, and answer row for row."""

import io
import sys

import numpy as np
import pytest

from tests.data.test_columns import table
from tests.support import write
from xlm.dispatch import Dispatcher
from xlm.tasks.batch import Output

FORMATS = ["a.tsv", "a.csv", "a.jsonl"]


@pytest.fixture(scope="module")
def english(pairs):
    return [en for en, _ in pairs[:6]]


@pytest.fixture(scope="module")
def german(pairs):
    return [de for _, de in pairs[:6]]


@pytest.fixture(scope="module")
def classifier_of(train, tmp_path_factory, pairs):
    def run(header, row, **options):
        folder = tmp_path_factory.mktemp("classifier")
        rows = [row(n, en, de, ["good", "bad"][n % 2]) for n, (en, de) in enumerate(pairs[:40])]
        path = table(str(folder / "a.tsv"), header, rows)
        return train(task="classify", train=f"en={path}", savedir=folder / "run", **options)

    return run


@pytest.fixture(scope="module")
def classifier(classifier_of):
    return classifier_of(["id", "text", "label"], lambda n, en, de, label: (n, en, label))


@pytest.fixture(scope="module")
def pair_classifier(classifier_of):
    return classifier_of(["premise", "hypothesis", "label"], lambda n, *cells: cells)


@pytest.fixture(scope="module")
def translator(models):
    return models["translation"]


@pytest.fixture
def read(cli, monkeypatch):
    """Run `generate` with a model that echoes. Return its prompts, or else its question."""
    monkeypatch.setattr(Dispatcher, "__call__", lambda _, texts: [[Output(t)] for t in texts])

    def run(model, path, *flags):
        status, output, error = cli("generate", "--checkpoint", model.path, "--input", path, *flags)
        return output.splitlines() if status == 0 else error

    return run


def piped(monkeypatch, text):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
    return "-"


# Classifiers


def test_a_classifier_labels_a_table_as_it_labels_its_texts(cli, classifier, english):
    rows = [(n, text, "good") for n, text in enumerate(english)]
    command = "generate", "--checkpoint", classifier.path, "--input"
    _, expected, _ = cli(*command, write("a.txt", "\n".join(english)))
    assert cli(*command, table("test.tsv", ["id", "text", "label"], rows))[:2] == (0, expected)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("row_count", [1, 6])
@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("id text label", lambda n, text: (n, text, "bad")),
        ("id text label", lambda n, text: (n, text, "")),
        ("id text", lambda n, text: (n, text)),
        ("Sentiment Review", lambda n, text: ("fine", text)),
        ("title Text", lambda n, text: (f"This is story {n}.", text)),
        ("text", lambda n, text: (text,)),
        ("tweet", lambda n, text: (text,)),
    ],
)
def test_a_classifier_reads_the_text(read, classifier, english, name, row_count, header, row):
    texts = english[:row_count]
    path = table(name, header.split(), [row(n, text) for n, text in enumerate(texts)])
    assert read(classifier, path) == texts


@pytest.mark.parametrize("row", ["{0}\t{1}\tgood", "bad\t{1}", "{0},{1},bad", "{1};good"])
def test_piped_rows_without_a_header(read, classifier, english, monkeypatch, row):
    text = "\n".join(row.format(n, text) for n, text in enumerate(english))
    assert read(classifier, piped(monkeypatch, text)) == english


def test_a_piped_csv_with_a_header(read, classifier, translator, monkeypatch):
    for model in (classifier, translator):
        assert read(model, piped(monkeypatch, 'id,text\n7,"Yes, a dog."\n')) == ["Yes, a dog."]


def test_the_runs_own_columns_come_first(read, classifier_of, english):
    model = classifier_of(
        ["text", "kalimat", "y"], lambda n, en, de, label: (de, en, label), columns=["kalimat", "y"]
    )
    path = table("a.csv", ["kalimat", "text"], [(text, "Ein Satz.") for text in english])
    assert read(model, path) == english
    assert read(model, path, "--columns", "text") == ["Ein Satz."] * 6
    assert read(model, table("b.csv", ["kalimat"], [english[:1]])) == english[:1]
    assert read(model, table("c.csv", ["id", "text"], enumerate(english))) == english


def test_columns_may_name_the_label_as_in_training(read, classifier, english):
    path = table("a.tsv", ["a", "b"], [(text, "other") for text in english])
    assert read(classifier, path, "--columns", "a", "b") == english
    assert "--columns c" in read(classifier, path, "--columns", "c")


def test_a_real_choice_is_a_question(read, classifier, english, german):
    path = table("a.tsv", None, zip(english, german, strict=True))
    assert "--columns TEXT" in read(classifier, path)
    assert read(classifier, path, "--columns", 2) == german


def test_a_pair_classifier(read, pair_classifier, english, german):
    rows = list(zip(english, german, strict=True))
    typed = ["\t".join(row) for row in rows]
    assert read(pair_classifier, write("a.txt", "\n".join(["", *typed, "", ""]))) == [
        "",
        *typed,
        "",
    ]
    assert read(pair_classifier, write("b.txt", "Go.\tyes\n" * 4)) == ["Go.\tyes"] * 4
    assert read(pair_classifier, table("a.tsv", None, [(*row, "bad") for row in rows])) == typed
    for name in FORMATS:
        path = table(name, ["id", "hypothesis", "premise"], [(7, de, en) for en, de in rows])
        assert read(pair_classifier, path) == typed
    path = table("b.tsv", ["text", "label"], [(text, "bad") for text in english])
    assert "which 2 columns" in read(pair_classifier, path)


# Rows and lines


def test_each_row_keeps_its_place(read, classifier):
    rows = {
        "1,A dog runs.,good": "A dog runs.",
        "2,,good": "",
        ",,": "",
        "": "",
        '3,"Two\nlines.",': "Two lines.",
        "4,NULL,bad": "",
        "5,One, too many.,bad": "",
        "id,text,label": "",
        "6,A cat sleeps.,bad": "A cat sleeps.",
    }
    path = write("a.csv", "\n".join(["My reviews", "id,text,label", *rows, ",,", ""]))
    assert read(classifier, path) == list(rows.values())
    path = write("a.jsonl", '{"text": "A."}\n\n{"text": null}\n{"id": 3}\n{"text": "B."}\n')
    assert read(classifier, path) == ["A.", "", "", "", "B."]
    path = write("a.tsv", "1\t\n2\tA dog runs.\n3\tA cat sleeps.\n")
    assert read(classifier, path) == ["", "A dog runs.", "A cat sleeps."]


@pytest.mark.parametrize("name", ["a.txt", "a.csv", "a.tsv"])
@pytest.mark.parametrize(
    "lines",
    [
        ["Yes, the dog runs.", "No, it sleeps.", "Well,then it eats.", "So, 5,000 dogs."],
        ["The dog runs.", "It sleeps\there.", "It eats."],
        ["NULL", "dog", "", "cat"],
    ],
)
def test_plain_lines_stay_whole(read, classifier, translator, name, lines):
    for model in (classifier, translator):
        assert read(model, write(name, "\n".join(lines))) == lines
        if name != "a.txt" and "NULL" not in lines:
            assert read(model, write(name, "\n".join(["text", *lines]))) == lines


@pytest.mark.parametrize("top", ["My reviews\n\n", "sep=,\n", "```csv\n"])
def test_what_stands_above_a_single_column(read, classifier, english, top):
    path = write("a.csv", top + "\n".join(["text", *english, "```"]))
    assert read(classifier, path) == english


def test_comments_in_json_lines_are_no_rows(read, classifier):
    path = write("a.jsonl", '# Exported today\n{"text": "A."}\n{"text": "B."}\n')
    assert read(classifier, path) == ["A.", "B."]


def test_one_line_with_a_tab_is_no_table(read, translator, monkeypatch):
    assert read(translator, piped(monkeypatch, "A dog.\tIt runs.\n")) == ["A dog.\tIt runs."]


def test_each_file_has_its_own_columns(read, translator, english):
    table("a1.csv", ["note", "x"], [("Checked by me.", text) for text in english])
    table("a2.csv", ["id", "text"], enumerate(english))
    assert read(translator, "a?.csv", "--columns", "x") == english * 2


# Translators


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("header", ["en de", "English German", "source target", "source de"])
def test_a_translator_reads_the_other_language(read, translator, english, german, name, header):
    path = table(name, ["id", *header.split()], zip(range(6), english, german, strict=True))
    assert read(translator, path) == english
    assert read(translator, path, "--to", "de") == english
    assert read(translator, path, "--to", "en") == german
    assert read(translator, path, "--lang", "de") == german


def test_a_pair_without_names_is_told_by_its_text(read, translator, english, german):
    path = table("a.tsv", None, zip(german, english, strict=True))
    assert read(translator, path) == german
    assert read(translator, path, "--to", "de") == english
    assert read(translator, path, "--to", "de", "--columns", 1, 2) == english


@pytest.mark.parametrize("header", ["id text label", "id en de", "id source target"])
def test_a_translator_reads_the_one_text(read, translator, english, header):
    last = "good" if "label" in header else ""
    path = table("a.csv", header.split(), [(n, text, last) for n, text in enumerate(english)])
    assert read(translator, path) == read(translator, path, "--to", "de") == english


def test_a_translator_asks_about_texts_that_are_no_pair(read, translator, english):
    rows = list(zip(english, english[::-1], strict=True))
    assert "--columns TEXT" in read(translator, table("a.tsv", ["title", "answer"], rows))
    assert "no column for en" in read(translator, table("a.tsv", ["fr", "es"], rows))
    path = table("a.tsv", ["id", "de"], enumerate(english))
    assert "no column for en" in read(translator, path, "--to", "de")
    path = table("a.tsv", ["id", "text"], [(1, ""), (2, "")])
    assert "--columns" in read(translator, path)


def test_a_translation_memory(read, translator):
    variants = '<tuv xml:lang="de"><seg>Ja.</seg></tuv><tuv xml:lang="en"><seg>Yes.</seg></tuv>'
    path = write("a.tmx", f"<tmx><body><tu>{variants}</tu></body></tmx>")
    assert read(translator, path, "--to", "de") == ["Yes."]
    assert read(translator, path, "--to", "en") == ["Ja."]


def test_translators_files_give_their_sources(read, translator):
    pytest.importorskip("polib")
    header = 'msgid ""\nmsgstr "Language: de\\n"\n\n'
    path = write("a.po", header + 'msgid "Yes."\nmsgstr "Ja."\n\nmsgid "A dog."\nmsgstr ""\n')
    assert read(translator, path, "--columns", 1) == ["Yes.", "A dog."]
    unit = '<trans-unit id="1"><source>Yes.</source></trans-unit>'
    languages = 'source-language="en" target-language="de"'
    path = write(
        "a.xlf", f'<xliff version="1.2"><file {languages}><body>{unit}</body></file></xliff>'
    )
    assert read(translator, path, "--columns", 1) == ["Yes."]


def test_a_workbook(read, classifier):
    workbook = pytest.importorskip("openpyxl").Workbook()
    for row in (["id", "text"], [1, "A dog runs."], [], [3, None], [4, 'It says "no".']):
        workbook.active.append(row)
    workbook.save("a.xlsx")
    assert read(classifier, "a.xlsx") == ["A dog runs.", "", "", 'It says "no".']


def test_parquet(read, classifier, english):
    pyarrow = pytest.importorskip("pyarrow")
    parquet = pytest.importorskip("pyarrow.parquet")
    parquet.write_table(pyarrow.table({"label": [-1] * 7, "text": [None, *english]}), "a.parquet")
    assert read(classifier, "a.parquet") == ["", *english]


# Other models and commands


def test_masks_are_filled_in_a_column(read, models):
    texts = ["The <mask> runs.", "A dog <mask>."]
    assert read(models["masked"], table("a.tsv", ["id", "text"], enumerate(texts))) == texts


def test_a_tagged_file_gives_its_sentences(read, translator):
    path = write("a.conll", "Musa\tB-PER\nsings\tO\n\nKano\tB-LOC\nsleeps\tO\n")
    assert read(translator, path) == ["Musa sings", "Kano sleeps"]


def test_a_tagger_reads_a_column_of_sentences(read, train, english):
    path = write("a.conll", "".join(f"Musa\tB-PER\nsings\tO\n{n}\tO\n\n" for n in range(20)))
    model = train(task="tag", train=f"en={path}")
    for name in FORMATS:
        assert read(model, table(name, ["id", "text"], enumerate(english))) == english


def test_a_template_reads_rows_as_records(read, train, pairs):
    path = table("train.tsv", ["source", "target"], pairs[:20])
    model = train(task="prompted", template="translation", train=f"en={path}", bptt_len=128)
    assert read(model, write("a.csv", "id,Source\n1,A dog.\n")) == ['{"source": "A dog."}']
    assert read(model, write("b.csv", "id,text\n1,A dog.\n")) == ["A dog."]
    assert read(model, write("a.txt", "A dog.\n")) == ["A dog."]


def test_score_reads_a_text_or_a_pair(cli, models, english, german):
    path = table("a.csv", ["id", "de", "en"], zip(range(6), german, english, strict=True))
    typed = write("a.txt", "\n".join(map("\t".join, zip(english, german, strict=True))))
    score = "score", models["translation"].path, "--input"
    assert cli(*score, path)[:2] == (0, cli(*score, typed)[1])

    score = "score", models["causal"].path, "--input"
    _, expected, _ = cli(*score, write("b.txt", "\n".join(german)))
    assert cli(*score, path, "--lang", "de")[:2] == (0, expected)
    assert cli(*score, path, "--columns", "de")[:2] == (0, expected)
    assert cli(*score, path)[0] == 2


@pytest.mark.parametrize("name", FORMATS)
def test_embed_reads_the_text(cli, models, english, name):
    texts = [*english, "", "The end."]
    path = table(name, ["id", "text", "label"], [(n, text, "a") for n, text in enumerate(texts)])
    cli("embed", models["masked"].path, "--input", path, "--output", "a.npy")
    np.testing.assert_allclose(np.load("a.npy"), models["masked"].embed(texts), atol=1e-5)
