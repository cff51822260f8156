"""The reader follows a file's layout, and a resumed run follows the one that it stored."""

import dataclasses
import json
import shutil
from pathlib import Path

import pytest
import torch

import xlm
from tests.support import jsonl, same_weights, state_of, write
from xlm.data.columns import ColumnChoice
from xlm.data.layout import Dialect, FileLayout
from xlm.data.sniff_table import sniff_table
from xlm.data.tabular import read_cells

PAIRS = [(f"The child reads {n} books.", f"Das Kind liest {n} Bücher.") for n in range(60)]
ROWS = [(en, ("few", "many")[n % 2]) for n, (en, _) in enumerate(PAIRS)]


def table(name, rows, delimiter="\t", encoding="utf-8"):
    return write(name, "".join(delimiter.join(row) + "\n" for row in rows).encode(encoding))


def test_a_layout_holds_every_guess_and_survives_as_plain_data():
    path = Path(table("a.csv", [("My corpus",), ("en", "de"), *PAIRS], ";", "cp1252"))
    layout = sniff_table(path, None, ColumnChoice(["de", "en"]))
    assert (layout.encoding, layout.newline) == ("cp1252", "\n")
    assert layout.dialect == Dialect(";", quoted=False)
    assert (layout.header, layout.header_line, layout.columns) == (("en", "de"), 2, (1, 0))
    assert FileLayout.from_state(json.loads(json.dumps(layout.to_state()))) == layout


def test_the_reader_does_what_the_layout_says():
    path = Path(table("a.tsv", [("en", "de"), *PAIRS]))
    guessed = sniff_table(path, None, ColumnChoice())
    layout = dataclasses.replace(guessed, header=(), header_line=0, columns=(1,))
    assert list(read_cells(path, layout))[:2] == [(1, ["de"]), (2, [PAIRS[0][1]])]


def refuse_guessing(monkeypatch):
    for guess in (
        "xlm.data.sniff.text_form",
        "xlm.data.formats.is_table",
        "xlm.data.sources.count_columns",
        "xlm.data.columns.ColumnChoice.choose",
    ):
        monkeypatch.setattr(guess, lambda *_, **__: pytest.fail("it guesses again"))


DATA = {
    "text": lambda: {"train": table("a.txt", PAIRS, " ", "cp1252")},
    "table": lambda: {"train": table("a.txt", [("de", "en"), *PAIRS]), "task": "translation"},
    "json": lambda: {"train": jsonl("a.jsonl", [{"text": en} for en, _ in PAIRS])},
    "named columns": lambda: {"train": table("a.tsv", PAIRS), "columns": ["2"]},
    "one table twice": lambda: {
        "train": [f"{name}={table('a.tsv', [('en', 'de'), *PAIRS])}" for name in ("en", "de")]
    },
}


@pytest.mark.parametrize("name", DATA)
def test_a_resumed_run_reads_as_before_without_a_guess(train, monkeypatch, name):
    flags = DATA[name]() | {"max_update": 3, "cache_dir": "cache"}
    train(**flags, savedir="whole")
    train(**flags, stop_after=1)
    shutil.rmtree("cache")
    refuse_guessing(monkeypatch)
    xlm.train(re_training="checkpoints", device="cpu")
    assert same_weights("checkpoints", "whole")


@pytest.mark.parametrize(
    ("task", "file", "guess"),
    [
        (
            "classify",
            lambda: table("a.tsv", [("text", "label"), *ROWS]),
            "xlm.data.sniff_table.detect_dialect",
        ),
        (
            "tag",
            lambda: write("a.conll", "".join(f"Ade{n} B-PER\nlo O\n\n" for n in range(60))),
            "xlm.data.sniff.text_form",
        ),
        (
            "table",
            lambda: table("a.csv", [("Text", "Amount"), *ROWS * 4], ","),
            "xlm.data.sniff.text_form",
        ),
    ],
)
def test_a_features_format_reads_by_its_stored_layout(train, monkeypatch, task, file, guess):
    flags = {"task": task, "train": file(), "max_update": 2, "cache_dir": "cache"}
    train(**flags, savedir="whole")
    train(**flags, stop_after=1)
    shutil.rmtree("cache")
    monkeypatch.setattr(guess, lambda *_: pytest.fail("it guesses again"))
    xlm.train(re_training="checkpoints", device="cpu")
    assert same_weights("checkpoints", "whole")


def stored_layout():
    ((reading,),) = state_of("checkpoints")["file_layouts"].values()
    return FileLayout.from_state(reading["layout"])


@pytest.fixture
def stopped_run(train):
    path = table("a.tsv", [("en", "de"), *PAIRS])
    train(train=f"en,de={path}", task="translation", max_update=2, stop_after=1)
    assert stored_layout().columns == (0, 1)


def test_other_columns_are_not_overruled_by_the_stored_layout(stopped_run):
    xlm.train(re_training="checkpoints", device="cpu", columns=["2", "1"], trust_data=True)
    assert stored_layout().columns == (1, 0)


def test_a_changed_file_is_guessed_at_anew(stopped_run):
    table("a.tsv", [("de", "en"), *(pair[::-1] for pair in PAIRS)])
    xlm.train(re_training="checkpoints", device="cpu")
    assert stored_layout().columns == (1, 0)


def test_a_checkpoint_without_layouts_guesses_anew(stopped_run, caplog):
    state = state_of("checkpoints") | {"file_layouts": {}}
    torch.save(state, "checkpoints/checkpoint_last.pt")
    xlm.train(re_training="checkpoints", device="cpu")
    assert stored_layout().columns == (0, 1)
    assert "changed" not in caplog.text


def test_a_checkpoint_does_not_quote_a_tables_title(train, pairs, caplog):
    caplog.set_level("INFO", "xlm")
    rows = "".join(f"{en}\t{de}\n" for en, de in pairs)
    path = write("a.tsv", f"Patient interviews, confidential\nen\tde\n{rows}")
    train(train=f"en,de={path}", max_update=2, stop_after=1)
    assert "confidential" in caplog.text
    assert "confidential" not in str(state_of("checkpoints"))
    caplog.clear()
    xlm.train(re_training="checkpoints", device="cpu")
    assert "Tokenizing" not in caplog.text
