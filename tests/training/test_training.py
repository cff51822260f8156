import logging
import math
from pathlib import Path

import pytest
import torch

import xlm
from tests.support import (
    TASKS,
    assert_same_sgd_steps,
    metrics_of,
    same_weights,
    slow,
    state_of,
    write,
)
from xlm.config import TrainOptions
from xlm.metrics.base import LOSSES
from xlm.training.optim import lr_factor
from xlm.training.state import Progress
from xlm.upgrade import FORMAT


def validations(folder="checkpoints"):
    return [row for row in metrics_of(folder) if "valid/loss" in row]


def test_a_run_folder(train):
    train(task="masked+translation", max_epoch=4, save_epoch=2, savedir="deep/run")
    assert {path.name for path in Path("deep/run").glob("[!.]*")} == {
        *(f"checkpoint_{name}.pt" for name in (2, 4, "best", "last")),
        *("text.field", "vocab.txt", "options.toml", "metrics.jsonl", "samples.json"),
    }
    state, rows = state_of("deep/run"), validations("deep/run")
    assert (state["format"], state["epoch"], state["iteration"]) == (FORMAT, 4, rows[-1]["update"])
    assert state["args"]["task"] == "masked+translation"
    assert state["best_loss"] == min(row["valid/loss"] for row in rows) < rows[0]["valid/loss"]
    last = rows[-1]
    masked = [last[f"valid/masked/{language}/loss"] for language in ("en", "de")]
    paired = [
        last[f"valid/{n}/loss"] for n in ("tlm/en-de", "translation/en-de", "translation/de-en")
    ]
    assert last["valid/loss"] == pytest.approx((sum(masked) / 2 + sum(paired) / 3) / 2)
    assert last["train/translation/en-de/passes"] == 4


def test_the_header(train, pairs, caplog):
    caplog.set_level(logging.INFO, "xlm")
    rows = (
        "".join(f"{en}\t{de}\n" for en, de in pairs) + "Alone.\t\nno tab\n" + "x " * 300 + "\ty\n"
    )
    train(task="translation", train="en,de=" + write("a.tsv", rows), max_update=1)
    for expected in (
        "de: 196 lines",
        "100.00% coverage",
        "dropped 1 with a blank side; dropped 1 over --src-maxlen",
        "a.tsv, line 202: 'no tab'",
        "held out for validation",
        "400 types",
        "90% of batches translate (en-de, de-en)",
        "8,240 parameters",
        "cpu (1 thread)",
    ):
        assert expected in caplog.text


@pytest.mark.parametrize("optimizer", ["muon", "adamw", *slow("adam", "sgd", "adagrad")])
def test_every_optimizer_learns_and_resumes(train, optimizer):
    train(optimizer=optimizer, max_epoch=3, savedir="whole")
    train(optimizer=optimizer, max_epoch=3, stop_after=5)
    xlm.train(re_training="checkpoints", device="cpu")
    first, *_, last = validations()
    assert last["valid/loss"] < first["valid/loss"] - 0.03
    assert same_weights("whole", "checkpoints")


@pytest.mark.parametrize("task", TASKS)
def test_micro_batches_give_the_same_update(train, task):
    rows = "".join(f"{'a b ' * n}c\t{'x ' * (40 - n)}y\n" for n in (0, 1, 2, 30, 31, 9))
    data = write("unequal.tsv", rows)
    settings = {"task": task, "train": data, "valid": data, "lines": "records", "bptt_len": 99}
    settings |= {"optimizer": "sgd", "clip": 0, "dropout": 0, "max_update": 3}
    settings["best_metric"] = "loss"  # a near tie could change a translation, and so its chrF
    train(**settings, savedir="whole")
    train(**settings, savedir="split", micro_batch_size=1)
    assert_same_sgd_steps("whole", "split")
    # Rounding decides retrieval among such similar rows, and a gain is a difference of losses.
    whole, split = (
        {name: value for name, value in validations(run)[-1].items() if "retrieval" not in name}
        for run in ("whole", "split")
    )
    assert whole == pytest.approx(split, rel=1e-4, abs=1e-5)


@pytest.mark.parametrize("task", TASKS)
def test_validation_is_the_same_at_any_batch_size_and_seed(train, models, task):
    frozen = {"task": task, "init": models[task].path, "layers": 2, "lr": 1e-12, "max_update": 1}
    train(**frozen, savedir="a")
    train(**frozen, savedir="b", batch_tokens=40, micro_batch_size=3, seed=9, mask_rate=0.5)
    (a,), (b,) = validations("a"), validations("b")
    # The same few hundred float32 losses are added in another order.
    assert a["valid/loss"] == pytest.approx(b["valid/loss"], rel=1e-5)
    stored = state_of(models[task].path)["progress"]["scores"]
    assert a["valid/loss"] == pytest.approx(stored["valid/loss"], rel=1e-5)


def test_validation_does_not_disturb_training(train):
    train(task="masked", max_update=9, savedir="rarely")
    train(task="masked", max_update=9, savedir="often", valid_updates=2)
    assert [row["update"] for row in validations("often")] == [2, 4, 6, 8, 9]
    assert same_weights("rarely", "often")


def test_the_seed_matters_and_the_callers_random_state_does_not(train):
    before = torch.get_rng_state()
    train(max_update=2, savedir="a")
    assert torch.equal(torch.get_rng_state(), before)
    torch.manual_seed(123)
    train(max_update=2, savedir="b")
    train(max_update=2, savedir="c", seed=2)
    assert same_weights("a", "b")
    assert not same_weights("a", "c")


def test_clipping_bounds_the_step(train):
    settings = {"optimizer": "sgd", "warmup": 0, "max_update": 1}
    train(**settings, lr=1e-12, savedir="start")
    train(**settings, lr=1, clip=0.01, savedir="moved")
    start, moved = state_of("start")["weights"], state_of("moved")["weights"]
    assert math.hypot(*((moved[n] - start[n]).norm() for n in start)) == pytest.approx(
        0.01, rel=0.01
    )


def test_a_time_budget_ends_with_a_validation(train):
    train(max_minutes=0.004)
    state = state_of("checkpoints")
    assert state["progress"]["seconds"] >= 0.24
    assert validations()[-1]["update"] == state["iteration"]


def test_patience_stops_and_the_best_is_kept(train):
    model = train(
        train=write("a.txt", "a b\n" * 500), valid=write("b.txt", "b b b a a a\n"),
        tokenizer="word", max_epoch=50, patience=2, warmup=0,
    )  # fmt: skip
    best, last = state_of(model.path), state_of("checkpoints")
    assert last["epoch"] == best["epoch"] + 2 < 50


def test_best_metric_chooses_the_checkpoint(train):
    model = train(max_epoch=2, best_metric="valid/causal/de/loss")
    lowest = min(row["valid/causal/de/loss"] for row in validations())
    assert state_of(model.path)["progress"]["score"] == lowest


@pytest.mark.parametrize("task", TASKS)
def test_a_corpus_of_one_line_trains(train, task, caplog):
    train(
        task=task,
        train=write("a.tsv", "Hi.\tHallo.\n"),
        max_epoch=2,
        batch_tokens=None,
        batch_size=1,
    )
    assert "validates on what it trains on" in caplog.text
    assert math.isfinite(state_of("checkpoints")["best_loss"])


@pytest.mark.parametrize("task", TASKS)
def test_bfloat16_learns_as_float32_does_with_an_untied_head(train, task):
    flags = {"task": task, "tied_embed": False, "activation_dropout": 0.1, "attention_dropout": 0.1}
    flags["count_init"] = False  # which would leave a few updates little to learn
    train(**flags, lr=1e-12, max_update=1, savedir="untrained")
    for precision in ("float32", "bfloat16"):
        train(**flags, max_update=12, precision=precision, savedir=precision)
    untrained, exact, rounded = (state_of(n) for n in ("untrained", "float32", "bfloat16"))
    assert rounded["weights"]["transformer.head.weight"].dtype == torch.float32
    assert not same_weights("float32", "bfloat16")
    assert rounded["best_loss"] == pytest.approx(exact["best_loss"], abs=0.05)
    assert rounded["best_loss"] < untrained["best_loss"] - 0.5


def test_init_keeps_the_weights_and_appends_tags(train, models):
    model = train(task="translation", init=models["masked"].path, layers=None, lr=1e-12)
    assert model.tokenizer.tokens == [*models["masked"].tokenizer.tokens, "<2de>", "<2en>"]
    old, new = state_of(models["masked"].path)["weights"], state_of(model.path)["weights"]
    torch.testing.assert_close({name: new[name][: len(old[name])] for name in new}, old)


def factors(at, **flags):
    options = TrainOptions.of(flags)
    return [lr_factor(options, Progress(update=n, seconds=n), epoch_length=100) for n in at]


def test_schedules():
    at, approx = [0, 49, 300, 650, 999], lambda *values: pytest.approx(values, abs=0.021)
    assert factors(at, max_update=1000) == approx(0.02, 1, 1, 0.5, 0)
    assert factors(at, max_epoch=10) == factors(at, max_update=1000, max_epoch=50)
    assert factors(at, max_minutes=1000 / 60) == approx(0, 1, 1, 0.5, 0)
    assert factors(at, max_update=1000, min_lr=0.006) == approx(0.02, 1, 1, 0.6, 0.6)
    assert factors([500], max_update=1000, schedule="cosine") == approx(0.5)
    assert factors([9, 19, 79], schedule="inverse-sqrt", warmup=20) == approx(0.5, 1, 0.5)
    assert factors([0, 10**6], max_epoch=0) == approx(0, 1)


def test_plateau_halves_the_rate_when_validation_stalls():
    progress, options = Progress(update=500), TrainOptions(schedule="plateau")
    for loss in (3.0, 3.1, 2.0, 2.5):
        progress.record_validation({"valid/loss": loss}, "valid/loss", LOSSES[0])
    assert lr_factor(options, progress, 100) == 0.25


def test_a_run_that_ends_long_after_its_best_says_so(train, caplog):
    train(max_epoch=2)
    assert "validations old" not in caplog.text
    data = {"train": write("a.txt", "a b\n" * 50), "valid": write("v.txt", "a a a b b b\n")}
    train(**data, tokenizer="word", max_epoch=60, patience=3)
    assert "is 3 validations old" in caplog.text
