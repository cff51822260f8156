import math
import re
import runpy
import shlex
import sys

import pytest

import xlm
from tests.support import ROOT, metrics_of, same_weights, write
from xlm.cli import build_parser

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


@pytest.fixture(autouse=True)
def _example(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    write("spotting.py", blocks("docs/extending.md", "python")[0])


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


def test_the_python_examples_run(capsys, train):
    train()
    pages = ("docs/python.md", "docs/checkpoints.md", "docs/tables.md")
    for code in (code for page in pages for code in blocks(page, "python")):
        exec(code, {})
        assert capsys.readouterr().out


def test_the_reference_of_options_is_current():
    script = runpy.run_path(str(ROOT / "docs/make_options.py"))
    assert script["current_page"]() == script["PAGE"].read_text("utf-8")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_parse_and_links_lead_somewhere(page):
    for line in "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines():
        line = re.sub(r"^python (train|generate)\.py", r"xlm \1", line)
        if line.startswith("xlm ") and "--help" not in line:
            words = shlex.split(line, comments=True)[1:]
            assert build_parser(words).parse_args(words).command
    for target in re.findall(r"\]\((?!https)([^)#]+)", page.read_text("utf-8")):
        assert (page.parent / target).exists()
