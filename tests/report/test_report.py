import shutil
import sys
from html.parser import HTMLParser
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import xlm
from tests.support import ROOT, jsonl, metrics_of, write

MARKUP = '<script>alert(1)</script> <img src=x> $\\frac$ & "'


class Page(HTMLParser):
    """A page's tags, the addresses that it refers to, and its text."""

    def __init__(self, path):
        super().__init__()
        self.tags = []
        self.links = []
        self.text = ""
        self.feed(Path(path).read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        for name, value in attributes:
            if name.endswith(("src", "href")):
                self.links.append(value)

    def handle_data(self, data):
        self.text += data


def section_of(path, title):
    """Return the HTML between a heading and the next."""
    _, _, rest = Path(path).read_text("utf-8").partition(f"<h2>{title}</h2>")
    return rest.partition("<h2>")[0]


def test_runs_stand_side_by_side_on_a_page_that_needs_nothing_else(models, cli):
    folders = [model.path.parent for model in models.values()]
    status, _, _ = cli("report", *folders)
    assert status == 0
    page = Page("report.html")
    assert all(link.startswith("#") for link in page.links)
    assert page.tags.count("svg") > 12
    for figure in ("causal/de", "tlm/en-de", "learning rate", "tokens a second", "de → en"):
        assert figure in page.text
    for fact in ("Samples", "Map of", "400 types", "--task"):
        assert fact in page.text
    for folder in folders:
        assert folder.name in page.text


def test_a_pairs_links_are_drawn(models, cli):
    cli("report", models["translation"].path.parent, "--output", "a.html")
    section = section_of("a.html", "Word alignment")
    assert section.count("<svg") == 1 and section.count("<text") > 10


@pytest.mark.parametrize(
    ("task", "metric", "is_share"), [("prompted", "answer_f1", False), ("masked", "accuracy", True)]
)
def test_only_a_share_is_drawn_from_0_to_1(cli, task, metric, is_share):
    shutil.copytree(ROOT / "tests/format1/runs" / task, "run")
    score = f"valid/{task}/en/{metric}"
    jsonl("run/metrics.jsonl", [{"update": 1, score: 0.3}, {"update": 2, score: 60}])
    cli("report", "run")
    section = section_of("run/report.html", "Other scores")
    assert "<svg" in section
    assert ("100%" in section) == is_share


def test_text_from_a_corpus_stays_text(train, pairs, cli):
    data = write("pairs.tsv", "".join(f"{en} {MARKUP}\t{de} {MARKUP}\n" for en, de in pairs))
    train(task="translation", train=[data], max_update=2, savedir="<b>$x$", trust_data=True)
    cli("report", "<b>$x$")
    page = Page("<b>$x$/report.html")
    assert MARKUP in page.text and "<b>$x$" in page.text
    assert "script" not in page.tags and "img" not in page.tags


def test_a_run_that_is_under_way_or_damaged_shows_what_there_is(train, models, cli):
    train(stop_after=1, savedir="begun")
    shutil.copytree(models["masked"].path.parent, "torn")
    write("torn/metrics.jsonl", Path("torn/metrics.jsonl").read_bytes()[:-20])
    write("torn/samples.json", '{"samples": [1]}')
    status, _, log = cli("report", "begun", "torn/checkpoint_best.pt", "--output", "a/b.html")
    assert status == 0
    assert "skipped 1 line" in log and "samples.json is damaged" in log
    assert "masked/en" in Page("a/b.html").text


@pytest.mark.parametrize(
    ("flags", "fault"),
    [(["."], "is no run folder"), ([".", "--output", "metrics.jsonl"], "must end in .html")],
)
def test_a_wrong_folder_or_output_is_named(cli, flags, fault):
    status, _, error = cli("report", *flags)
    assert status == 2 and fault in error


@pytest.mark.parametrize(
    ("package", "command"),
    [("matplotlib", ["report", "."]), ("tensorboard", ["train", "--tensorboard"])],
)
def test_a_missing_extra_is_named(cli, monkeypatch, package, command):
    monkeypatch.setitem(sys.modules, package, None)
    status, _, error = cli(*command)
    assert status == 2 and "pip install '.[" in error
    assert not Path("checkpoints").exists()


def test_tensorboard_has_the_same_scores_also_after_going_back(train):
    train(task="translation", max_epoch=3, save_epoch=1)
    for _ in range(2):
        xlm.train(re_training="checkpoints/checkpoint_1.pt", tensorboard=True, device="cpu")

    curves = {}
    for row in metrics_of("checkpoints"):
        for name, value in row.items():
            if "/" in name:
                curves.setdefault(name, []).append((row["update"], pytest.approx(value)))
    assert "valid/loss" in curves
    events = EventAccumulator("checkpoints/tensorboard").Reload()
    for name, curve in curves.items():
        assert [(event.step, event.value) for event in events.Scalars(name)] == curve


def test_runs_that_differ_only_in_seed_get_a_mean_and_a_spread(train, cli):
    quick = {"max_update": 2, "show_samples": 0, "valid_pairs": 0}
    train(**quick, savedir="a", seed=1)
    train(**quick, savedir="b", seed=2)
    train(**quick, savedir="c", seed=3, lr=0.02)
    first = metrics_of("a")[-1]["valid/loss"]
    second = metrics_of("b")[-1]["valid/loss"]
    cli("report", "a", "b", "c")
    spread = f"{(first + second) / 2:.3f} ± {abs(first - second) / 2**0.5:.3f}"
    assert f"a, bvalid/loss{spread}" in Page("report.html").text


@pytest.mark.parametrize("is_on_training", [False, True])
def test_scores_on_training_data_are_labelled(train, corpus, cli, is_on_training):
    train(valid=[corpus] if is_on_training else [], max_update=1, savedir="run")
    assert cli("report", "run")[0] == 0
    assert ("on training data" in Page("run/report.html").text) == is_on_training
