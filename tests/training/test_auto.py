"""The settings that are fitted to a run's text, budget and device."""

import itertools
import math
import os
import time
import tomllib
from pathlib import Path

import pytest
import torch

import xlm
from tests.support import SPECK, TASKS, metrics_of, options_of, same_weights, state_of, write
from xlm.config import TrainOptions
from xlm.training import auto

BOTH = "translation+backtranslation"
CPU = auto.Machine()
T4 = auto.Machine.with_gpu(65e12)  # FLOP/s
H100 = auto.Machine.with_gpu(989e12)
SIZES = [1, 4e4, 4e5, 4e6, 4e7, 4e8, 2e9]  # in bytes
BUDGETS = [{}, {"max_minutes": 2}, {"max_minutes": 600}, {"max_update": 50}, {"max_epoch": 0}]
TWO_MILLION_TOKENS = 7e6  # bytes


def fitted(size, device=CPU, paired=0, alphabet=80, **flags):
    """The options of a run on `size` bytes of text, of which `paired` are real sentence pairs."""
    options = TrainOptions.of(flags)
    text = auto.TextSize(size, paired, alphabet)
    rules = auto.rules_of(options)
    chosen = auto.fit(options, rules, text, device, has_budget=auto.has_budget(flags), preset={})
    return TrainOptions.of(chosen | flags)


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("device", [CPU, H100])
@pytest.mark.parametrize("budget", BUDGETS, ids=str)
def test_more_text_gives_a_model_no_smaller_and_no_more_dropout(budget, device, task):
    runs = [fitted(size, device, task=task, **budget) for size in SIZES]
    for less, more in itertools.pairwise(runs):
        assert less.embed_dim <= more.embed_dim
        assert less.layers <= more.layers
        assert less.vocab_size <= more.vocab_size
        assert less.dropout >= more.dropout


@pytest.mark.parametrize("device", [CPU, H100])
@pytest.mark.parametrize("budget", ["max_epoch", "max_update", "max_minutes"])
def test_a_larger_budget_gives_a_model_no_smaller(budget, device):
    for size in SIZES:
        runs = [fitted(size, device, **{budget: amount}) for amount in (1, 10, 1000, 100_000)]
        for less, more in itertools.pairwise(runs):
            assert less.embed_dim <= more.embed_dim
            assert less.vocab_size <= more.vocab_size


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize(("device", "widest"), [(CPU, 256), (T4, 768), (H100, 768)])
def test_every_setting_stays_in_its_range(device, widest, task):
    for size, budget in itertools.product(SIZES, BUDGETS):
        run = fitted(size, device, task=task, **budget)
        assert run.embed_dim in range(128, widest + 1, 64)
        assert 4 <= run.layers <= 12
        assert 1000 <= run.vocab_size <= 32_000
        assert run.batch_tokens in (1024, 2048, 4096, 8192, 16_384, 32_768)
        assert 0 <= run.dropout <= 0.33
        assert 0.01 <= run.weight_decay <= 0.5


def test_the_width_is_128_at_two_million_tokens_and_doubles_for_16_times_as_many():
    widths = [fitted(TWO_MILLION_TOKENS * times, H100).embed_dim for times in (1, 16, 256)]
    assert widths == [128, 256, 512]


def test_without_a_budget_less_text_gets_more_epochs_from_1_to_40():
    multiples = (1 / 1000, 1 / 4, 1, 4, 250)
    epochs = [fitted(TWO_MILLION_TOKENS * times).max_epoch for times in multiples]
    assert epochs == [40, 20, 10, 5, 1]
    assert fitted(TWO_MILLION_TOKENS, max_update=50).max_epoch is None


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("epochs", [1, 3])
def test_up_to_three_passes_get_no_regularization(task, epochs):
    run = fitted(TWO_MILLION_TOKENS, task=task, max_epoch=epochs)
    assert (run.dropout, run.subword_dropout, run.weight_decay) == (0, 0, 0.01)


def test_more_passes_get_more_dropout_and_30_get_the_documented_rate():
    rates = [fitted(4e5, max_epoch=epochs).dropout for epochs in (3, 10, 30, 90)]
    assert rates == sorted(set(rates))
    assert rates[2] == 0.22


def test_minutes_are_many_passes_over_little_text_and_few_over_much():
    little = fitted(4e5, max_minutes=10)
    assert little.vocab_size <= 3000 and little.dropout > 0.1 and little.weight_decay > 0.1
    much = fitted(2e9, max_minutes=10)
    assert (much.embed_dim, much.dropout) == (128, 0)


def test_masks_are_spread_only_for_a_masked_model_on_fresh_text():
    assert fitted(1e7, task="masked", max_epoch=1).spread_masks
    assert not fitted(1e7, task="masked", max_epoch=10).spread_masks
    assert not fitted(1e7, task="causal", max_epoch=1).spread_masks


def test_a_masked_model_gets_a_larger_batch_only_for_a_long_run():
    long = fitted(1e7, task="masked", max_epoch=1)
    assert long.batch_tokens == 2 * fitted(1e7, task="causal", max_epoch=1).batch_tokens
    assert long.batch_tokens == 2 * fitted(1e7, task="masked", max_update=400).batch_tokens


def test_a_faster_device_gets_a_larger_model_and_batch_only_if_there_is_text_for_them():
    cpu, t4, h100 = [fitted(2e9, device, max_minutes=2) for device in (CPU, T4, H100)]
    assert cpu.embed_dim < t4.embed_dim < h100.embed_dim
    assert cpu.batch_tokens < t4.batch_tokens < h100.batch_tokens

    cpu, h100 = [fitted(4e5, device, max_minutes=2) for device in (CPU, H100)]
    assert (h100.embed_dim, h100.batch_tokens) == (cpu.embed_dim, cpu.batch_tokens)


def test_a_card_that_is_not_known_counts_as_a_modest_one(monkeypatch):
    def machine_with(card):
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: card)
        return auto.Machine.of(torch.device("cuda"))

    cpu = auto.Machine.of(torch.device("cpu"))
    assert cpu.speedup < machine_with("NVIDIA GeForce RTX 3060").speedup < T4.speedup
    assert machine_with("Tesla T4") == T4
    assert machine_with("NVIDIA H100 80GB HBM3") == H100


def test_an_apple_gpu_is_expected_to_reach_a_tenth_of_a_base_m1s_peak():
    assert auto.Machine.of(torch.device("mps")) == auto.Machine.with_gpu(2.6e12)


def test_a_faster_kind_of_cpu_is_regularized_for_its_further_passes(monkeypatch):
    dropouts = []
    for library, has_bfloat16 in ((None, False), (object(), False), (object(), True)):
        monkeypatch.setattr(auto.kernels, "library", lambda library=library: library)
        monkeypatch.setattr(auto, "has_bfloat16", lambda _, answer=has_bfloat16: answer)
        machine = auto.Machine.of(torch.device("cpu"))
        dropouts.append(fitted(4e6, machine, max_minutes=10).dropout)
    assert dropouts[0] < dropouts[1] < dropouts[2]


def test_only_a_translator_with_time_to_spare_gets_rdrop():
    def weight(task="translation", size=4e6, **flags):
        return fitted(size, paired=size, task=task, **flags).rdrop_weight

    assert weight(max_minutes=60) > 0
    assert weight(max_minutes=20) == 0
    assert weight(max_epoch=100) == 0
    assert weight("masked+translation", max_minutes=60) == 0
    assert weight("translation+backtranslation", max_minutes=600) == 0
    assert weight(max_minutes=60, translate_share=0) == 0
    assert weight(size=4e5, max_minutes=60) == 0


def test_a_translators_long_run_decodes_more_validation_pairs():
    runs = [fitted(4e6, paired=4e6, task="translation", max_epoch=n) for n in (1, 20, 1000)]
    assert [run.decoded_rows for run in runs] == [200, 400, 1000]


def test_the_settings_depend_on_neither_the_cores_nor_the_clock(corpus, monkeypatch):
    flags = {"task": "translation", "train": corpus, "max_minutes": 2}
    expected = options_of(**flags)
    monkeypatch.setenv("XLM_CACHE", "empty")  # so that the text is measured again
    seconds = itertools.count()
    monkeypatch.setattr(time, "perf_counter", lambda: next(seconds))
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    assert options_of(**flags) == expected


def test_the_vocabulary_has_room_for_the_bytes_and_every_character_of_chinese():
    characters = [chr(0x4E00 + number) for number in range(2000)]
    lines = ["".join(characters[start : start + 20]) for start in range(0, 2000, 20)]
    options = options_of(train=write("a.txt", "\n".join(lines)), max_update=1)
    assert options.vocab_size > 256 + len(characters)


def test_fewer_real_pairs_give_synthetic_ones_a_larger_share_from_30_to_70_percent():
    flags = {"task": "translation", "synthetic": ["en,de=written.tsv"], "max_epoch": 5}
    few, more, many = [fitted(2e6, paired=size, **flags) for size in (1e5, 2e5, 1e6)]
    assert few.synthetic_share == 0.7 > more.synthetic_share > many.synthetic_share == 0.3
    # Five epochs are worth 50 passes over these pairs, and each should be seen about 25 times.
    assert math.isclose(50 * (1 - more.synthetic_share), 25)
    # The dropout suits the passes over the real pairs, which are what a model would memorize.
    assert few.dropout > more.dropout > many.dropout > fitted(2e6, **flags).dropout
    assert few.finetune_share == 0 < many.finetune_share


@pytest.mark.parametrize("task", ["translation", BOTH])
def test_synthetic_pairs_and_plain_text_do_not_count_as_real(pairs, task):
    write("real.tsv", "".join(f"{en}\t{de}\n" for en, de in pairs[:10]))
    write("more.tsv", "".join(f"{en} {n}\t{de} {n}\n" for n in range(3) for en, de in pairs))
    write("more.txt", "".join(f"{de} {n}\n" for n in range(3) for _, de in pairs))
    if task == BOTH:
        data = {"train": ["en,de=real.tsv", "de=more.txt"]}
    else:
        data = {"train": "en,de=real.tsv", "synthetic": "en,de=more.tsv"}
    options = options_of(task=task, max_epoch=3, **data)
    assert options.synthetic_share == 0.7 and options.dropout > 0.2


@pytest.mark.parametrize(
    ("plain", "share"), [(["de"], 0.3), (["de", "en"], 0.3), (["de", "fr"], 0)]
)
def test_a_run_ends_on_the_pairs_only_if_they_teach_every_direction(pairs, plain, share):
    write("real.tsv", "".join(f"{en}\t{de}\n" for en, de in pairs))
    write("more.txt", "".join(f"{de} !\n" for _, de in pairs))
    train = ["en,de=real.tsv", *(f"{name}=more.txt" for name in plain)]
    assert options_of(task=BOTH, train=train, max_epoch=2).finetune_share == share


def test_it_is_the_default_says_what_it_chose_and_flags_win(corpus, caplog):
    flags = {"train": corpus, "max_update": 2, "dropout": 0.05, "batch_size": 2, "device": "cpu"}
    with caplog.at_level("INFO"):
        xlm.train(**flags)
    stored = tomllib.loads(Path("checkpoints/options.toml").read_text())
    assert "fitted to 0.02 MB of text: --embed-dim 128" in caplog.text
    assert (stored["embed-dim"], stored["vocab-size"], stored["dropout"]) == (128, 1000, 0.05)
    assert "batch-tokens" not in stored
    xlm.train(preset="checkpoints/options.toml", savedir="again", device="cpu")
    xlm.train(**flags, preset="auto", savedir="named", stop_after=1)
    xlm.train(**flags, preset="auto", savedir="named", re_training="auto")
    assert same_weights("checkpoints", "again") and same_weights("checkpoints", "named")


def test_a_recipes_first_stage_is_fitted_and_the_next_keeps_its_model(corpus):
    flags = {"train": corpus, "max_update": 1, "batch_size": 1, "show_samples": 0, "device": "cpu"}
    recipe = write("recipe.toml", "[[stage]]\nlr = 0.01\n[[stage]]\nlr = 0.005\n")
    xlm.train(**flags, preset=recipe)
    last = state_of("checkpoints")["args"]
    assert (last["lr"], last["embed_dim"]) == (0.005, options_of(**flags, savedir="a").embed_dim)


@pytest.mark.parametrize(
    ("flags", "position"),
    [
        ({}, 512),
        ({"target_position": 0}, 0),
        ({"translate_share": 0}, 0),
        ({"architecture": "gpt2"}, 0),
        ({"lang_embed": True}, 0),
    ],
    ids=str,
)
def test_translations_begin_at_one_position_also_in_later_runs(train, corpus, flags, position):
    train(task="translation", max_update=1, savedir="first", **flags)
    assert state_of("first")["args"]["target_position"] == position
    assert options_of(init="first", train=corpus, **flags).target_position == position


@pytest.mark.parametrize(
    ("flags", "shares"),
    [
        ({}, (0.9, 0.3)),
        ({"train": "en,de,fr=three.tsv"}, (0.9, 0.5)),
        ({"task": "masked+translation"}, (0.75, 0.5)),
        ({"translate_share": 0}, (0, 0.5)),
        ({"task": BOTH, "train": ["en,de=two.tsv", "de=plain.txt"]}, (0.9, 0.3)),
        ({"task": BOTH, "train": ["en,de=two.tsv", "en=plain.txt"]}, (0.9, 0.5)),
        ({"preset": "tiny"}, (0.9, 0.3)),
    ],
    ids=str,
)
def test_a_translator_favours_the_order_in_which_a_pair_is_named(corpus, pairs, flags, shares):
    write("two.tsv", "".join(f"{en}\t{de}\n" for en, de in pairs))
    write("plain.txt", "".join(f"Das ist Satz {n}.\n" for n in range(50)))
    write("three.tsv", "".join(f"{en}\t{de}\tLe {en.lower()}\n" for en, de in pairs))
    options = options_of(**{"task": "translation", "train": corpus, "max_update": 1} | flags)
    assert (options.translate_share, options.reverse_share) == shares


def test_learned_positions_cannot_be_moved(train):
    with pytest.raises(xlm.OptionError, match="--target-position needs the rotary"):
        train(task="translation", architecture="gpt2", target_position=512)


def test_a_trained_model_keeps_its_sizes_even_with_preset_auto(models, corpus):
    options = options_of(preset="auto", train=corpus, init=models["causal"].path)
    assert options.embed_dim == SPECK["embed_dim"]


def test_a_translator_is_chosen_by_its_mean_chrf(train, caplog):
    with caplog.at_level("INFO"):
        train(task="translation", max_update=24, valid_updates=8)
    rows = [row for row in metrics_of("checkpoints") if "valid/loss" in row]
    for row in rows:
        both = [row[f"valid/translation/{direction}/chrf"] for direction in ("en-de", "de-en")]
        assert row["valid/chrf"] == pytest.approx(sum(both) / 2)
    best = max(rows, key=lambda row: row["valid/chrf"])
    assert state_of("checkpoints/checkpoint_best.pt")["iteration"] == best["update"]
    assert f"mean {best['valid/chrf']:.3f}"[:-2] in caplog.text
    xlm.train(re_training="checkpoints", best_metric="chrf")


@pytest.mark.parametrize("flags", [{"translate_share": 0}, {"valid": "en=a.txt"}])
def test_with_nothing_to_translate_the_loss_chooses(train, flags):
    write("a.txt", "The dog sleeps.\n")
    train(task="masked+translation", max_update=1, **flags)
    assert state_of("checkpoints")["args"]["best_metric"] == "valid/loss"


def test_costly_validations_are_thinned_and_resuming_keeps_to_that(train, pairs):
    text = write("a.txt", "".join(f"{en}\n" for en, _ in pairs[:40]))
    flags = SPECK | {"train": text, "valid": text, "max_epoch": 11, "valid_share": 0.1}
    train(**flags, savedir="whole")
    epochs = [row["epoch"] for row in metrics_of("whole") if "valid/loss" in row]
    assert 4 <= epochs[0] <= 5 and epochs[1:] == [2 * epochs[0], 11]
    assert Path("whole/checkpoint_10.pt").exists()
    train(**flags, stop_after=9)
    xlm.train(re_training="checkpoints", device="cpu")
    assert metrics_of("whole") == metrics_of("checkpoints")
