"""Marks for a row without a label, and the classes that look like them."""

import pytest

import xlm
from tests.classify.test_columns import labelled_rows
from tests.data.test_columns import table
from xlm.classify.labels import classes_among


@pytest.mark.parametrize("mark", ["-1", "-1.0", "-100", "?", "NA", "N/A", "nan", "null"])
@pytest.mark.parametrize("classes", [{"0", "1", "2"}, {"good", "bad"}])
def test_a_mark_on_a_few_rows_is_no_class(mark, classes):
    assert classes_among(dict.fromkeys(classes, 30) | {mark: 3}) == classes


@pytest.mark.parametrize(
    "counts",
    [
        {"-1": 20, "0": 50, "1": 30},
        {"-1": 2, "+1": 90},
        {"-2": 30, "-1": 3, "0": 30, "1": 30, "2": 30},
        {"favor": 30, "against": 30, "None": 20},
        {"yes": 30, "no": 30, "unknown": 30},
        {"+": 30, "-": 30},
    ],
)
def test_classes_that_look_like_marks(counts):
    assert classes_among(counts) == set(counts)


@pytest.mark.parametrize("mark", ["None", "unknown", "NA"])
def test_a_word_among_numbers_is_no_class(mark):
    assert classes_among({"0": 30, "1": 30, mark: 90}) == {"0", "1"}


@pytest.mark.parametrize(
    "counts",
    [
        {"0": 50, "1": 50, "-1": 2},
        {"0": 30, "1": 30, "2": 30, "-1": 30},
        {"EU": 30, "SA": 30, "NA": 30},
        {"yes": 30, "no": 30, "unknown": 1},
    ],
)
def test_a_doubt_is_a_question(counts):
    with pytest.raises(xlm.DataError, match=r"name the classes: --labels \w+ \w+"):
        classes_among(counts)


def test_one_number_is_one_class():
    assert classes_among({"1.0": 3, "1": 30, "0.0": 30, "0.5": 30}) == {"1", "0.0", "0.5"}


def test_minus_is_a_label_beside_plus():
    rows = [(f"A man has {n} dogs.", "+-"[n % 2]) for n in range(10)]
    assert labelled_rows(table("a.tsv", ["text", "label"], rows)) == rows


def write_labelled(name, pairs, labels):
    rows = [(en, label) for (en, _), label in zip(pairs, labels, strict=False)]
    return "en=" + table(name, ["text", "label"], rows)


@pytest.mark.parametrize("labels", [{}, {"labels": ["0", "1", "2"]}])
def test_unlabelled_rows_are_left_out_and_counted(train, pairs, caplog, labels):
    caplog.set_level("INFO", "xlm")
    data = write_labelled("a.tsv", pairs, [0, 1, 2] * 20 + [-1] * 3)
    valid = write_labelled("b.tsv", pairs[100:], [0.0, 1.0, 2.0, -1.0])
    model = train(task="classify", train=data, valid=valid, **labels)
    assert model.tasks["classify"].labels == ("0", "1", "2")
    assert "left out 3 without a label" in caplog.text

    assert model.evaluate(valid) == model.evaluate(write_labelled("c.tsv", pairs[100:], [0, 1, 2]))
    for mark in (-1, ""):
        with pytest.raises(xlm.DataError, match=r"has no labels.*generate --input"):
            model.evaluate(write_labelled("test.tsv", pairs, [mark] * 9))


def test_labels_make_a_mark_a_class(train, pairs):
    data = write_labelled("a.tsv", pairs, [0, 1] * 20 + [-1] * 2)
    model = train(task="classify", train=data, labels=["-1", "0", "1"])
    assert "classify/en/accuracy" in model.evaluate(write_labelled("b.tsv", pairs, [-1] * 4))


def test_a_classifier_learns_the_names_of_parquets_labels(train, pairs):
    pyarrow = pytest.importorskip("pyarrow")
    parquet = pytest.importorskip("pyarrow.parquet")
    features = '{"label": {"_type": "ClassLabel", "names": ["bad", "good"]}}'
    rows = pyarrow.table(
        {"text": [en for en, _ in pairs[:42]], "label": [0, 1] * 20 + [-1] * 2},
        metadata={"huggingface": f'{{"info": {{"features": {features}}}}}'},
    )
    parquet.write_table(rows, "a.parquet")
    assert train(task="classify", train="en=a.parquet").tasks["classify"].labels == ("bad", "good")
    numbered = train(task="classify", train="en=a.parquet", labels=["0", "1"], savedir="numbered")
    assert "classify/en/accuracy" in numbered.evaluate("en=a.parquet")
