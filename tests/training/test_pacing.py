"""A timed run is regularized for the passes that it really makes."""

import pytest
import torch

import xlm
from tests.support import SPECK, options_of
from xlm.training.state import Progress

RATES = {"dropout": 0.2, "subword_dropout": 0.1, "substitution_share": 0.3}


def rates_of(trainer):
    transformer = trainer.network.transformer
    (substitution,) = trainer.network.by_name["translation"].substitutions.values()
    assert {block.dropout for block in transformer.blocks} == {transformer.dropout}
    return [transformer.dropout, trainer.loader.subword_dropout.rate, substitution.share]


@pytest.mark.parametrize(
    ("passes", "expected_passes", "scale"),
    [(2, 300, 0), (6, 12, 0.5), (12, 12, 1), (100, 12, 1), (6, 0, 1)],
)
def test_the_rates_follow_the_speed_downwards_also_after_resuming(
    corpus, monkeypatch, passes, expected_passes, scale
):
    flags = SPECK | RATES | {"task": "translation", "train": corpus, "max_minutes": 10}
    trainer = xlm.Trainer(**flags, expected_passes=expected_passes, paced=[*RATES], stop_after=2)
    seconds = 600 / passes / trainer.loader.epoch_length
    record_update = Progress.record_update
    monkeypatch.setattr(
        Progress, "record_update", lambda self, _, skipped: record_update(self, seconds, skipped)
    )
    trainer.fit()
    wanted = pytest.approx([scale * rate for rate in RATES.values()])
    assert rates_of(trainer) == wanted

    resumed = xlm.Trainer(**flags, re_training="auto", stop_after=3)
    resumed.fit()
    assert rates_of(resumed) == wanted

    changed = xlm.Trainer(**flags | {"dropout": 0.4}, re_training="auto", stop_after=4)
    changed.fit()
    assert rates_of(changed) == pytest.approx([0.4, *wanted.expected[1:]])


@pytest.mark.parametrize(
    ("passes", "paced", "weight"), [(13, True, 2), (11, True, 0), (11, False, 2)]
)
def test_a_fitted_rdrop_is_skipped_while_the_run_is_short_of_passes(
    corpus, monkeypatch, passes, paced, weight
):
    flags = SPECK | RATES | {"task": "translation", "train": corpus, "max_minutes": 10}
    names = ["dropout", "rdrop_weight"] if paced else ["dropout"]
    trainer = xlm.Trainer(**flags, rdrop_weight=2, expected_passes=40, paced=names, stop_after=2)
    seconds = 600 / passes / trainer.loader.epoch_length
    record_update = Progress.record_update
    monkeypatch.setattr(
        Progress, "record_update", lambda self, _, skipped: record_update(self, seconds, skipped)
    )
    trainer.fit()
    task = trainer.network.by_name["translation"].train()
    ids = torch.tensor([[300, 301]])
    assert task.pair_batch(ids, ids, task.directions[0]).rdrop_weight == weight


def test_only_fitted_rates_and_a_budget_of_time_are_paced(corpus):
    flags = {"task": "translation", "train": corpus}
    assert options_of(**flags, max_minutes=2).expected_passes > 30
    assert options_of(**flags, max_minutes=2).paced == ("dropout", "substitution_share")
    assert options_of(**flags, max_minutes=2, dropout=0.2).paced == ("substitution_share",)
    assert not options_of(**flags, max_epoch=30).paced


def test_a_stored_run_repeats_its_pacing_but_for_a_rate_that_is_given(train):
    train(max_minutes=10, stop_after=1)
    flags = {"preset": "checkpoints/options.toml", "savedir": "again"}
    assert options_of(**flags).paced == ("dropout", "subword_dropout")
    assert options_of(**flags, dropout=0.01).paced == ("subword_dropout",)
