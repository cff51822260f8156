"""Which checkpoint is kept, and whether it has learnt anything."""

import pytest

import xlm
from tests.classify.test_classify import ROWS, SMALL, table
from tests.support import SPECK, metrics_of, options_of, state_of, write
from xlm.classify.task import MACRO_F1
from xlm.evaluation.floors import failures_to_learn
from xlm.training.state import Progress


def test_the_best_checkpoint_has_the_highest_macro_f1(caplog):
    flags = SMALL | {"embed_dim": 32, "vocab_size": 600, "dropout": 0, "max_epoch": 4}
    valid = table("valid.tsv", ROWS[340:])
    model = xlm.train(**flags, train=table("train.tsv", ROWS[:340]), valid=valid)
    best = state_of(model.path)
    assert best["args"]["best_metric"] == "valid/macro_f1"
    scores = [row["valid/macro_f1"] for row in metrics_of("checkpoints") if "valid/loss" in row]
    assert best["progress"]["scores"]["valid/macro_f1"] == max(scores)
    model.evaluate(valid)
    assert "has not learnt" not in caplog.text


def test_the_loss_decides_only_between_equal_scores():
    progress = Progress()
    stalls = []
    for score, loss in [(0.5, 1.0), (0.5, 0.9), (0.5, 0.95), (0.5001, 9.0), (0.5, 0.1)]:
        progress.record_validation({"valid/loss": loss, "f1": score}, "f1", MACRO_F1)
        stalls.append(progress.stalled)
    assert stalls == [0, 0, 1, 0, 1]


def test_without_labelled_validation_data_the_loss_chooses():
    valid = write("valid.txt", "A dog sings.\n" * 9)
    flags = SMALL | {"task": "masked+classify", "train": table("train.tsv", ROWS)}
    assert options_of(**flags, valid=valid).best_metric == "valid/loss"


def test_the_mean_accuracy_of_labels_leaves_out_that_of_masked_tokens():
    flags = SMALL | {"task": "masked+classify", "best_metric": "accuracy", "max_update": 1}
    xlm.train(**flags, train=table("train.en.tsv", ROWS))
    row = metrics_of("checkpoints")[-1]
    assert row["valid/accuracy"] == row["valid/classify/en/accuracy"]


def test_a_classifier_that_gives_every_text_one_label_says_so(caplog):
    # The validation rows have one text, so they all get one label.
    valid = table("valid.en.tsv", [("A dog.", label) for label in ("past", "past", "future")])
    model = xlm.train(**SMALL, train=table("train.en.tsv", ROWS), valid=valid, max_update=2)
    assert "has not learnt classify/en" in caplog.records[-1].message
    caplog.clear()
    assert model.evaluate(valid)["classify/en/accuracy_floor"] == pytest.approx(2 / 3)
    assert "commonest label would score 66.7%" in caplog.text


def test_a_tagger_that_says_only_o_says_so(caplog):
    train = write("train.conll", "".join(f"a O\nb O\nc{n} O\n\n" for n in range(60)))
    valid = write("valid.conll", "a O\nb B-PER\n\n")
    flags = SPECK | {"task": "tag", "labels": ["O", "B-PER"], "max_epoch": 1, "batch_size": 1}
    model = xlm.train(**flags | {"batch_tokens": None}, train=f"en={train}", valid=f"en={valid}")
    assert "has not learnt tag/en: it finds none" in caplog.records[-1].message
    caplog.clear()
    model.evaluate(f"en={valid}")
    assert "has not learnt tag/en" in caplog.text
    caplog.clear()
    model.evaluate(f"en={train}")  # which has no span to find
    assert "has not learnt" not in caplog.text


@pytest.mark.parametrize(
    ("accuracy", "floor", "macro_f1", "has_failed"),
    [
        (0.48, 0.5, 0.48, True),  # guessing
        (0.95, 0.95, 0.49, True),  # always the commonest label
        (0.94, 0.95, 0.75, False),  # it finds the rare label, with some false alarms
        (0.9, 1.0, 0.47, False),  # the data has one label
        (0.6, 0.5, 0.55, False),
    ],
)
def test_what_counts_as_not_learnt(accuracy, floor, macro_f1, has_failed):
    scores = {"c/en/accuracy": accuracy, "c/en/accuracy_floor": floor, "c/en/macro_f1": macro_f1}
    assert bool(failures_to_learn(scores)) == has_failed
