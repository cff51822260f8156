"""A run whose files the first release guessed at opens, and resumes or says what to type."""

import pytest

import xlm
from tests.release.readings import READINGS, write_files
from tests.support import ROOT, state_of

FOLDER = ROOT / "tests/format1/readings"


def checkpoint(name):
    return FOLDER / f"{name.replace(' ', '-')}.pt"


def resume(name, **flags):
    flags = {"train": write_files(name), "savedir": "run", "device": "cpu"} | flags
    xlm.train(re_training=checkpoint(name), **flags)
    assert state_of("run")["iteration"] == 8


@pytest.mark.parametrize("name", READINGS)
def test_it_opens(name):
    assert xlm.load(checkpoint(name), device="cpu").score("the a k sleeps.").tokens == 5


@pytest.mark.parametrize("name", ["repeats", "swapped", "held too much", "ids"])
def test_files_that_now_give_other_rows_count_as_changed_data(name, caplog):
    resume(name)
    assert caplog.text.count("its epoch starts again") == 1
    assert state_of("run")["progress"]["epoch_start"] == 3


@pytest.mark.parametrize(
    ("name", "advice", "flags"),
    [
        ("first columns", "Pick with --columns", {"columns": [1, 2]}),
        ("unknown suffix", "--train und=FILE es=FILE", {"train": ["und=a.tar", "es=a.es"]}),
    ],
)
def test_it_says_what_to_type_and_then_resumes(name, advice, flags):
    with pytest.raises(xlm.DataError, match=advice):
        resume(name)
    resume(name, **flags)
