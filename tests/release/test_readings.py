"""A released run resumes on the same rows and the same hold-out, or is told why not."""

import json

import pytest

import xlm
from tests.release.readings import last_loss, write_files
from tests.support import ROOT, state_of

FOLDER = ROOT / "tests/format1/readings"
ENDINGS = json.loads((FOLDER / "endings.json").read_text())


def resume(name):
    """In two steps, since the second must not forget that the release began the run."""
    checkpoint = FOLDER / f"{name.replace(' ', '-')}.pt"
    flags = {"train": write_files(name), "savedir": "run", "device": "cpu"}
    xlm.train(re_training=checkpoint, stop_after=5, **flags)
    xlm.train(re_training="run", **flags)


@pytest.mark.parametrize("name", ["first columns", "repeats", "unknown suffix", "ids"])
def test_it_ends_as_under_the_release(name, caplog):
    resume(name)
    assert last_loss("run") == pytest.approx(ENDINGS[name], rel=1e-5)
    assert "changed" not in caplog.text
    assert ("misreading" in caplog.text) == (name in ("unknown suffix", "ids"))


@pytest.mark.parametrize("name", ["swapped", "held too much"])
def test_a_misread_file_counts_as_changed_data(name, caplog):
    resume(name)
    assert caplog.text.count("misread its") == caplog.text.count("its epoch starts again") == 1
    assert state_of("run")["progress"]["epoch_start"] == 3
