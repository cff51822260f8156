import shutil
import sys
from html.parser import HTMLParser
from pathlib import Path
from types import SimpleNamespace

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import xlm
from tests.support import metrics_of, write
from xlm.report import page as pages
from xlm.report.figures import Line

HOSTILE = '<script>alert(1)</script> <img src=x> $\\frac$ & "'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(Path(path).read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("src", "href"))]

    def handle_data(self, data):
        self.text += data


def test_runs_stand_side_by_side_on_a_page_that_needs_nothing_else(models, cli):
    folders = [model.path.parent for model in models.values()]
    assert cli("report", *folders)[0] == 0
    page = Page("report.html")
    assert all(link.startswith("#") for link in page.links) and page.tags.count("svg") > 12
    titles = ["causal/de", "tlm/en-de", "learning rate", "tokens a second", "de → en", "Samples"]
    for expected in (*titles, "Map of", "400 types", "--task", *(f.name for f in folders)):
        assert expected in page.text


@pytest.mark.parametrize(
    ("score", "is_share"),
    [("prompted/a/answer_f1", False), ("a/b/accuracy", True)],
)
def test_only_a_share_is_drawn_from_0_to_1(monkeypatch, score, is_share):
    options = SimpleNamespace(task="masked" if is_share else "prompted")
    monkeypatch.setattr(pages, "_names", lambda runs: [f"valid/{score}"])
    monkeypatch.setattr(pages, "_curves", lambda runs, name: [Line(0, [1, 2], [0.3, 60])])
    drawn = pages._other_scores([SimpleNamespace(checkpoint=SimpleNamespace(options=options))])
    assert "<svg" in drawn and ("100%" in drawn) == is_share


def test_text_from_a_corpus_stays_text(train, pairs, cli):
    data = write("pairs.tsv", "".join(f"{a} {HOSTILE}\t{b} {HOSTILE}\n" for a, b in pairs))
    train(task="translation", train=[data], max_update=2, savedir="<b>$x$")
    assert cli("report", "<b>$x$")[0] == 0
    page = Page("<b>$x$/report.html")
    assert HOSTILE in page.text and "<b>$x$" in page.text
    assert not {"script", "img"} & {*page.tags}


def test_a_run_that_is_under_way_or_damaged_shows_what_there_is(train, models, cli):
    train(stop_after=1, savedir="begun")
    shutil.copytree(models["masked"].path.parent, "torn")
    write("torn/metrics.jsonl", Path("torn/metrics.jsonl").read_bytes()[:-20])
    write("torn/samples.json", '{"samples": [1]}')
    status, _, said = cli("report", "begun", "torn/checkpoint_best.pt", "--output", "a/b.html")
    assert status == 0 and "skipped 1 line" in said and "samples.json is damaged" in said
    assert "masked/en" in Page("a/b.html").text
    assert "is no run folder" in cli("report", "a")[2]
    assert "must end in .html" in cli("report", "torn", "--output", "torn/metrics.jsonl")[2]


@pytest.mark.parametrize(
    ("package", "command"),
    [("matplotlib", ["report", "."]), ("tensorboard", ["train", "--tensorboard"])],
)
def test_a_missing_extra_is_named(cli, monkeypatch, package, command):
    monkeypatch.setitem(sys.modules, package, None)
    status, _, error = cli(*command)
    assert status == 2 and "pip install '.[" in error and not Path("checkpoints").exists()


def test_tensorboard_has_the_same_scores_also_after_going_back(train):
    train(task="translation", max_epoch=3, save_epoch=1)
    for _ in range(2):
        xlm.train(re_training="checkpoints/checkpoint_1.pt", tensorboard=True, device="cpu")
    events, rows = EventAccumulator("checkpoints/tensorboard").Reload(), metrics_of("checkpoints")
    for name in {name for row in rows for name in row if "/" in name}:
        expected = [(row["update"], pytest.approx(row[name])) for row in rows if name in row]
        assert [(event.step, event.value) for event in events.Scalars(name)] == expected


def test_runs_that_differ_only_in_seed_get_a_mean_and_a_spread(train, cli):
    for name, flags in {"a": {"seed": 1}, "b": {"seed": 2}, "c": {"seed": 3, "lr": 0.02}}.items():
        train(max_update=2, savedir=name, show_samples=0, valid_pairs=0, **flags)
    first, second = (metrics_of(name)[-1]["valid/loss"] for name in "ab")
    assert cli("report", "a", "b", "c")[0] == 0
    spread = f"{(first + second) / 2:.3f} ± {abs(first - second) / 2**0.5:.3f}"
    assert f"a, bvalid/loss{spread}" in Page("report.html").text
