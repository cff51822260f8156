"""The settings that a classifier gets when none is given."""

import logging

import pytest

import xlm
from tests.classify.test_classify import ROWS, table
from tests.support import SPECK, options_of
from xlm.classify.defaults import default_epochs


@pytest.mark.parametrize(("rows", "epochs"), [(20, 10), (500, 10), (2000, 5), (400_000, 3)])
def test_more_rows_get_fewer_epochs(rows, epochs):
    assert default_epochs(rows) == epochs


@pytest.mark.parametrize(
    ("budget", "epochs"), [({}, 5), ({"max_epoch": 7}, 7), ({"max_minutes": 9}, None)]
)
def test_the_epochs_follow_the_rows_unless_there_is_a_budget(budget, epochs):
    rows = [(f"{text} {number}", label) for number, (text, label) in enumerate(ROWS * 5)]
    train = table("train.tsv", rows)
    assert options_of(task="classify", train=train, **budget).max_epoch == epochs
    xlm.train(**SPECK | {"task": "masked", "max_update": 1}, savedir="base")
    assert options_of(task="classify", init="base", train=train, **budget).max_epoch == epochs


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({}, (0.003, 0.1, 0.15)),
        ({"lr": 0.02, "dropout": 0}, (0.02, 0, 0.15)),
        ({"tokenizer": "word"}, (0.003, 0.1, 0)),
        ({"optimizer": "adamw"}, (0.002, 0.1, 0)),
    ],
)
def test_a_new_classifier_is_small_and_learns_gently(flags, expected, caplog):
    caplog.set_level(logging.INFO, "xlm")
    options = options_of(task="classify", train=table("train.tsv", ROWS), **flags)
    assert (options.embed_dim, options.layers, options.batch_size) == (128, 4, 16)
    assert (options.peak_lr, options.dropout, options.subword_dropout) == expected
    assert "of text: --embed-dim 128" in caplog.text
    assert "--labels" not in caplog.text
