"""The objective that docs/extending.md shows does what the page says of it."""

import math
import sys

import pytest

import xlm
from tests.docs.pages import blocks_of
from tests.support import ROOT, metrics_of, same_weights, write


@pytest.fixture(autouse=True)
def _example(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))  # a custom task adds the working folder
    for block in blocks_of(ROOT / "docs/extending.md"):
        if block.file_name:
            write(block.file_name, block.text)


def test_the_example_objective_resumes_and_loads(train):
    flags = {"task": "masked+spotting:SpotSwaps", "swap_rate": 0.2, "max_update": 12}
    train(**flags, savedir="whole")
    train(**flags, stop_after=7)
    for attempt in (lambda: xlm.load("checkpoints"), lambda: xlm.train(re_training="checkpoints")):
        with pytest.raises(xlm.OptionError, match="never imported"):
            attempt()
    model = xlm.train(re_training="checkpoints", task=flags["task"], device="cpu")
    assert same_weights("whole", "checkpoints")
    assert "<mask>" not in model.generate("The <mask>.")


def test_the_example_objective_learns_more_than_how_often_tokens_are_swapped(train):
    """Every letter is equally common, so only a letter's neighbours tell whether it belongs."""
    data = write("a.txt", "abcdefg\n" * 600)
    flags = {"train": data, "valid": data, "tokenizer": "char", "embed_dim": 32, "heads": 4}
    train(task="spotting:SpotSwaps", **flags, dropout=0, swap_rate=0.2, max_update=120)
    swapped, last = 0.2 * 7 / 8, metrics_of("checkpoints")[-1]
    prior = -sum(share * math.log(share) for share in (swapped, 1 - swapped))
    assert last["valid/spotting/und/loss"] < prior / 2
    assert last["valid/spotting/und/error_rate"] < swapped / 2
