import re
import runpy
import shlex
import sys

import pytest

import xlm
from tests.support import ROOT, metrics_of, needs, same_weights, write
from xlm.cli import build_parser

pytestmark = needs("classify", "prompted", "table")

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


def test_the_example_objective_trains_resumes_and_loads(train, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    write("spotting.py", blocks("docs/architecture.md", "python")[0])
    task = "masked+spotting:SpotSwaps"
    train(task=task, max_epoch=3, savedir="whole")
    train(task=task, max_epoch=3, stop_after=30)
    for attempt in (lambda: xlm.load("checkpoints"), lambda: xlm.train(re_training="checkpoints")):
        with pytest.raises(xlm.OptionError, match="never imported"):
            attempt()
    model = xlm.train(re_training="checkpoints", task=task, device="cpu")
    assert same_weights("whole", "checkpoints")
    assert metrics_of("checkpoints")[-1]["valid/spotting/en/loss"] < 0.69  # a coin's loss
    assert "<mask>" not in model.generate("The <mask>.")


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
        if line.startswith("xlm "):
            assert build_parser().parse_args(shlex.split(line, comments=True)[1:]).command
    for target in re.findall(r"\]\((?!https)([^)#]+)", page.read_text("utf-8")):
        assert (page.parent / target).exists()
