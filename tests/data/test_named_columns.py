"""--columns, where a run's files have different headers."""

import pytest

import xlm
from tests.data.test_columns import PAIRS, table
from tests.support import read_rows

NOTED = [(f"Reader {n} has checked this.", en, yo) for n, (en, yo) in enumerate(PAIRS)]


@pytest.mark.parametrize("languages", ["", "en,yo="])
@pytest.mark.parametrize("name", ["b.tsv", "b.jsonl"])
@pytest.mark.parametrize("header", [("source", "target"), ("en", "yo"), ("a", "translation")])
def test_a_file_without_the_columns_reads_as_it_would_alone(languages, name, header):
    first = languages + table("a.csv", ("note", "a", "b"), NOTED)
    second = languages + table(name, header, PAIRS)
    alone = read_rows(second)
    assert alone[-30:] == PAIRS
    assert read_rows(first, second, columns=("a", "b")) == PAIRS + alone


def test_a_name_that_no_file_has_is_refused():
    paths = [table(name, ("source", "target"), PAIRS) for name in ("a.csv", "b.csv")]
    with pytest.raises(xlm.DataError, match="--columns c"):
        read_rows(*paths, columns=("source", "c"))


def test_another_language_does_not_stand_in():
    paths = table("a.csv", ("en", "yo"), PAIRS), table("b.csv", ("en", "fr"), PAIRS)
    with pytest.raises(xlm.DataError, match="--columns yo"):
        read_rows(*paths, columns=("en", "yo"))


def test_train_and_valid_may_differ(train, cli, pairs):
    rows = [(en, de, "xy"[n % 2]) for n, (en, de) in enumerate(pairs)]
    first = "en=" + table("a.csv", ("a", "note", "b"), rows[:20])
    second = "en=" + table("b.csv", ("text", "note", "label"), rows[20:40])
    valid = "en=" + table("c.csv", ("sentence", "note", "class"), rows[40:50])
    model = train(task="classify", train=[first, second], valid=valid, columns=["a", "b"])
    assert model.evaluate([first, second]) == model.evaluate([second, first], columns=["a", "b"])
    status, _, error = cli("check", first, "--valid", valid, "--columns", "a")
    assert status == 0, error
