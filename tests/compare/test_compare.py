import csv
import io
import json
import shutil
import statistics
from pathlib import Path

import numpy as np
import pytest
from markdown_it import MarkdownIt
from scipy import stats

import xlm
from tests.support import SPECK, jsonl, write
from xlm.compare import bootstrap
from xlm.compare.bootstrap import Estimate, estimate
from xlm.compare.comparison import Row
from xlm.compare.measures import Measure
from xlm.compare.settings import Setting, settings_of
from xlm.compare.tables import formatted
from xlm.sample import sample_labelled, sample_tagged


@pytest.fixture
def few_resamples(monkeypatch):
    monkeypatch.setattr(bootstrap, "RESAMPLES", 50)


def mean_of(values):
    counts = np.stack([values, np.ones(len(values))], 1)
    return Measure(counts, lambda sums: sums[0] / sums[1])


def test_one_seed_gets_the_interval_and_the_paired_test_of_a_textbook():
    rng = np.random.default_rng(0)
    difficulty = 5 * rng.normal(size=400)  # which only a paired test sees through
    first, second = difficulty + rng.normal(size=400), difficulty + rng.normal(size=400) + 0.1
    found = estimate([mean_of(second)], [mean_of(first)])
    # Two thousand resamples put a probability within 0.03, and a bound within a tenth of its reach.
    assert found.p_value == pytest.approx(stats.ttest_rel(second, first).pvalue, abs=0.03)
    interval = stats.ttest_1samp(second, 0).confidence_interval()
    assert (found.low, found.high) == pytest.approx(interval, abs=0.05)
    assert found.std is None
    assert estimate([mean_of(first)], [mean_of(first)]).p_value == 1


def test_a_difference_within_the_seeds_spread_is_not_significant():
    rows = np.random.default_rng(0).normal(size=200)

    def p_value(ours, theirs):
        return estimate([mean_of(rows + x) for x in ours], [mean_of(rows + x) for x in theirs])

    assert p_value([0.0, 1.0, 2.3], [0.1, 0.9, 2.0]).p_value > 0.5
    assert p_value([1.09, 1.1, 1.11], [0.99, 1.0, 1.01]).p_value < 0.01


@pytest.fixture(scope="module")
def ablation(tmp_path_factory, train):
    folder = tmp_path_factory.mktemp("ablation")
    for seed in (1, 2):
        train(seed=seed, max_update=1, savedir=folder / f"brief-seed{seed}")
        train(seed=seed, max_update=25, vocab_size=350, savedir=folder / f"long{seed}")
    return [folder / name for name in ("brief-seed1", "long1", "long2", "brief-seed2")]


@pytest.fixture
def english(pairs):
    return "en=" + write("test.txt", "".join(f"{en} Yes.\n" for en, _ in pairs))


def test_seeds_share_a_row_whose_mean_is_that_of_evaluate(ablation, english, cli):
    status, output, _ = cli("compare", *ablation, "--data", english, "--format", "json")
    brief, long = json.loads(output)
    assert (status, brief["name"], long["name"], long["seeds"]) == (0, "brief", "long", [1, 2])
    name = "causal/en/bits_per_byte"
    assert list(long["scores"]) == [name]
    each = [xlm.load(run).evaluate(english)[name] for run in long["runs"]]
    found = long["scores"][name]
    assert found["mean"] == pytest.approx(statistics.fmean(each), rel=1e-5)
    assert found["std"] == pytest.approx(statistics.stdev(each), abs=1e-4)
    assert found["low"] < found["mean"] < found["high"]
    assert brief["scores"][name]["p_value"] is None and found["p_value"] < 0.01


def test_what_cannot_be_compared_is_refused(ablation, english, models, cli):
    for arguments, expected in [
        ([*ablation[:2], "--metrics", "loss"], "different vocabularies"),
        ([ablation[0], "--metrics", "retrieval"], "--metrics must be among"),
        ([ablation[0], ablation[0] / "checkpoint_best.pt"], "are one model"),
        ([ablation[0], models["masked"].path], "no score in common"),
        ([ablation[0], "runs/absent/run"], "no such checkpoint"),
    ]:
        status, output, message = cli("compare", *arguments, "--data", english)
        assert (status, output) == (2, "") and expected in message


def test_runs_are_grouped_by_their_settings_and_by_those_of_their_starts(ablation, corpus):
    brief, long, other_long, _ = ablation
    for name, start in [("a/1", long), ("a/2", other_long), ("b/1", brief)]:
        xlm.train(init=start, train=corpus, max_update=1, savedir=name, device="cpu")
    shutil.copytree("a/1", "copy")  # Its seeds are taken, so something unknown must differ.
    settings = settings_of(["a/1", "b/1", "a/2", "copy", "a/2/checkpoint_last.pt"])
    assert [(setting.name, len(setting.runs)) for setting in settings] == [
        ("a", 2),
        ("1", 1),
        ("copy", 1),
        ("checkpoint_last.pt", 1),
    ]


def test_what_is_not_known_to_be_one_setting_is_kept_apart(ablation, train, corpus):
    _, long, other_long, _ = ablation
    for run in (long, other_long):
        xlm.load(run).export(f"{run.name}.pt", as_="model")
    train(seed=1, max_update=2, savedir="whole")
    train(seed=2, max_update=2, stop_after=1, savedir="paused")
    for seed, start in enumerate([long, long / "checkpoint_last.pt"]):
        xlm.train(init=start, train=corpus, max_update=1, seed=seed, savedir=f"from{seed}")
    assert len(settings_of(["long1.pt", "long2.pt", "whole", "paused", "from0", "from1"])) == 6


def data_and_run(task, pairs):
    if task == "classify":
        rows = [{"text": text, "label": label} for text, label in sample_labelled("en", 60, seed=1)]
        return "en=" + jsonl("a.jsonl", rows), {}
    if task == "prompted":
        records = [{"source": en, "target": de} for en, de in pairs[:12]]
        return "en=" + jsonl("a.jsonl", records), {"template": "summary"}
    sentences = []
    for words in sample_tagged(40, seed=1):
        if task == "parts":
            words = [(word, "INTJ" if len(word) > 3 else "X") for word, _ in words]
        sentences.append("".join(f"{word} {tag}\n" for word, tag in words))
    return "en=" + write("a.conll", "\n".join(sentences)), {"task": "tag"}


@pytest.mark.parametrize(
    ("task", "asked", "names"),
    [
        ("classify", [], ["macro_f1", "accuracy"]),
        ("tag", [], ["f1", "accuracy"]),
        ("parts", [], ["accuracy"]),
        ("prompted", ["rouge", "chrf"], ["chrf", "rouge1", "rouge2", "rougeL"]),
    ],
)
def test_each_task_has_the_scores_of_evaluate(pairs, cli, few_resamples, task, asked, names):
    data, flags = data_and_run(task, pairs)
    model = xlm.train(**SPECK | {"task": task, "train": data, "max_update": 12} | flags)
    metrics = ["--metrics", *asked] if asked else []
    _, output, _ = cli("compare", "checkpoints", "--data", data, *metrics, "--format", "json")
    ((_, scores),) = [(row["name"], row["scores"]) for row in json.loads(output)]
    assert [name.rpartition("/")[2] for name in scores] == names
    expected = model.evaluate(data, metrics=asked)
    scale = 1 if task == "prompted" else 100
    for name, found in scores.items():
        assert found["mean"] == pytest.approx(scale * expected[name])


@pytest.fixture
def few_pairs(pairs):
    return "en,de=" + write("few.tsv", "".join(f"{en}\t{de}\n" for en, de in pairs[:8]))


def test_a_translators_scores_are_sacrebleus(models, few_pairs, cli, few_resamples):
    translator = models["translation"]
    command = ["compare", translator.path, "--data", few_pairs, "--to", "de", "--beam", 1]
    rows = list(csv.DictReader(io.StringIO(cli(*command, "--format", "csv")[1])))
    expected = translator.evaluate(few_pairs, to="de", beam=1)
    assert [row["score"].rpartition("/")[2] for row in rows] == ["chrf", "chrf++", "bleu"]
    for row in rows:
        assert float(row["mean"]) == pytest.approx(expected[row["score"]], rel=1e-5)


def rows_named(name):
    score = "classify/en/macro_f1"
    return [
        Row(Setting("plain", ["a"], [1]), {score: Estimate(70, None, 65.04, 75, None)}),
        Row(Setting(name, ["b", "c"], [1, 2]), {score: Estimate(80, 1.26, 76, 84, 0.0005)}),
    ]


def test_the_table_as_text():
    assert formatted(rows_named("ours"), "text").splitlines()[:3] == [
        "Setting  Seeds  macro f1    95% CI        p",
        "plain    1      70.0        65.0 to 75.0",
        "ours     2      80.0 ± 1.3  76.0 to 84.0  < 0.001",
    ]


def test_a_runs_name_stays_text():
    name = "=a|<b>_c_&\\d%"
    page = MarkdownIt().enable("table").render(formatted(rows_named(name), "markdown"))
    assert "<td>=a|&lt;b&gt;_c_&amp;\\d%</td>" in page
    assert list(csv.reader(io.StringIO(formatted(rows_named(name), "csv"))))[2][0] == " " + name
    assert formatted(rows_named(name), "latex").splitlines()[6] == (
        r"=a\textbar{}$<$b$>$\_c\_\&\textbackslash{}d\% & 2 & 80.0 $\pm$ 1.3 & 76.0 to 84.0 & "
        r"$<$ 0.001 \\"
    )


def test_evaluate_keeps_the_translations_that_it_scored(models, pairs, few_pairs, cli):
    translator = models["translation"]
    command = ["evaluate", translator.path, "--data", few_pairs, "--beam", 1, "--metrics", "chrf"]
    status, output, notes = cli(*command, "--output", "out.de")
    expected = translator.translate([en for en, _ in pairs[:8]], to="de", beam=1)
    assert status == 0 and "chrf" in output and "only translation/en-de" in notes
    assert Path("out.de").read_text("utf-8").splitlines() == expected

    cli(*command, "--output", "out.jsonl")
    rows = list(map(json.loads, Path("out.jsonl").read_text("utf-8").splitlines()))
    assert [row["subject"] for row in rows[7:9]] == ["translation/en-de", "translation/de-en"]
    assert (rows[0]["input"], *rows[0]["references"]) == pairs[0]

    before = Path("few.tsv").read_bytes()
    status, output, _ = cli(*command, "--output", "few.tsv")
    assert (status, output, Path("few.tsv").read_bytes()) == (2, "", before)


def test_evaluate_keeps_labels_beside_their_texts(cli):
    rows = [{"text": f"={text}", "label": label} for text, label in sample_labelled("en", 40, 1)]
    model = xlm.train(**SPECK, task="classify", train=jsonl("a.jsonl", rows), max_update=1)
    assert cli("evaluate", "checkpoints", "--data", "a.jsonl", "--output", "out.csv")[0] == 0
    kept = list(csv.DictReader(io.StringIO(Path("out.csv").read_text("utf-8"))))
    assert [row["output"] for row in kept] == model.generate([row["text"] for row in rows])
    assert (kept[0]["input"], kept[0]["reference"]) == (" " + rows[0]["text"], rows[0]["label"])


def test_a_language_model_has_no_outputs_to_keep(models, english, cli):
    status, _, message = cli("evaluate", models["causal"].path, "--data", english, "--output", "o")
    assert status == 2 and "xlm score" in message and not Path("o").exists()
