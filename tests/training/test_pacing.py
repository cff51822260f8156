"""A timed run is regularized for the passes that it really makes."""

import pytest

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
    trainer = xlm.Trainer(**flags, expected_passes=expected_passes, stop_after=2)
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


def test_only_fitted_rates_and_a_budget_of_time_are_paced(corpus):
    flags = {"task": "translation", "train": corpus}
    assert options_of(**flags, max_minutes=2).expected_passes > 30
    assert not options_of(**flags, max_epoch=30).expected_passes
    for name, rate in RATES.items():
        assert not options_of(**flags, max_minutes=2, **{name: rate}).expected_passes


def test_a_rate_that_is_given_later_is_used_as_it_is(train):
    train(max_minutes=10, stop_after=1)
    preset = "checkpoints/options.toml"
    assert options_of(preset=preset, savedir="again").expected_passes
    assert not options_of(preset=preset, savedir="again", dropout=0.01).expected_passes
    assert options_of(re_training="auto").expected_passes
    assert not options_of(re_training="auto", dropout=0.01).expected_passes
