"""--preset auto."""

import itertools
import tomllib
from pathlib import Path

import pytest
import torch

import xlm
from tests.support import SPECK, metrics_of, same_weights, state_of, write
from xlm.config import TrainOptions
from xlm.training import auto
from xlm.training.auto import rules

SIZES = [1, 4e4, 4e5, 4e6, 4e7, 4e8, 2e9]
BOTH = "translation+backtranslation"
BUDGETS = [{}, {"max_minutes": 2}, {"max_minutes": 600}, {"max_update": 50}, {"max_epoch": 0}]


@pytest.mark.parametrize("task", ["causal", "masked", "translation"])
@pytest.mark.parametrize("card", [0, 24e12, 989e12])
@pytest.mark.parametrize("budget", BUDGETS, ids=str)
def test_more_text_gives_a_model_no_smaller_and_no_more_dropout(budget, card, task):
    chosen = [TrainOptions.of(rules(size, budget, card, task)) for size in SIZES]
    assert all(each.layers >= 4 for each in chosen)
    for less, more in itertools.pairwise(chosen):
        assert less.embed_dim <= more.embed_dim and less.vocab_size <= more.vocab_size
        assert less.dropout >= more.dropout
    assert all((each.max_epoch is None) == bool(budget) for each in chosen)


def test_little_text_gets_few_types_and_regularisation_and_one_pass_gets_none():
    little, once = rules(4e5, {"max_minutes": 10}, 0), rules(1e7, {"max_minutes": 2}, 0)
    assert little["vocab_size"] <= 3000 and min(little["dropout"], little["weight_decay"]) > 0.1
    assert (once["embed_dim"], once["dropout"], once["weight_decay"]) == (128, 0, 0.01)
    assert rules(2e9, {}, 65e12)["embed_dim"] > rules(2e9, {}, 0)["embed_dim"] > 128


@pytest.mark.parametrize(
    ("size", "budget", "task", "expected"),
    [
        (1e7, {"max_minutes": 1}, "masked", (True, 1024)),
        (1e7, {"max_update": 400}, "masked", (True, 1024)),
        (1e7, {"max_epoch": 1}, "masked", (True, 2048)),
        (1e7, {"max_epoch": 1}, "causal", (False, 1024)),
        (1e6, {}, "masked", (False, 1024)),
    ],
)
def test_masks_spread_on_fresh_text_and_much_of_it_doubles_the_batch(size, budget, task, expected):
    chosen = rules(size, budget, 0, task)
    assert (chosen["spread_masks"], chosen["batch_tokens"]) == expected


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        (2e9, [(192, 1024), (256, 2048), (448, 16384)]),
        (4e5, [(128, 1024)] * 3),  # little text needs its many small updates
    ],
)
def test_a_faster_card_gets_a_larger_model_and_update(size, expected, corpus, monkeypatch):
    monkeypatch.setattr(auto, "pick_device", lambda _: torch.device("cuda"))
    monkeypatch.setattr(auto, "_sizes", lambda _: [size, 0, 50])
    found, flags = [], {"max_minutes": 2}
    for card in ("NVIDIA GeForce RTX 3060", "Tesla T4", "NVIDIA H100 80GB HBM3"):
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _, card=card: card)
        options = TrainOptions.of({"train": [corpus], "cache_dir": "cache", **flags})
        options = auto.sized(options, flags)[0]
        found.append((options.embed_dim, options.batch_tokens))
    assert found == expected


@pytest.mark.parametrize(
    ("real", "flags", "share", "dropout"),
    [
        (1e5, {}, 0.7, 0.22),  # 100 passes alone, so 30
        (2e5, {}, 0.5, 0.2),
        (1e6, {}, 0.3, 0.08),
        (1e5, {"synthetic_share": 0.1}, 0.1, 0.32),
    ],
)
def test_real_pairs_get_enough_passes_and_the_dropout_for_them(real, flags, share, dropout):
    budget = {"max_epoch": 5} | flags
    assert rules(2e6, budget, 0, "translation")["dropout"] == 0.05
    chosen = rules(2e6, budget, 0, "translation", real)
    assert (chosen["synthetic_share"], chosen["dropout"]) == (share, dropout)
    assert chosen["finetune_share"] == (0 if real == 1e5 else 0.3)


@pytest.mark.parametrize("task", ["translation", BOTH])
def test_synthetic_pairs_and_plain_text_do_not_count_as_real(pairs, task):
    write("real.tsv", "".join(f"{en}\t{de}\n" for en, de in pairs[:10]))
    write("more.tsv", "".join(f"{en} {n}\t{de} {n}\n" for n in range(3) for en, de in pairs))
    write("more.txt", "".join(f"{de} {n}\n" for n in range(3) for _, de in pairs))
    data = {"train": ["en,de=real.tsv", "de=more.txt"]}
    data = data if task == BOTH else {"train": "en,de=real.tsv", "synthetic": "en,de=more.tsv"}
    brief = {"stop_after": 1, "show_samples": 0, "valid_pairs": 0, "device": "cpu"}
    xlm.train(task=task, max_epoch=3, **data, **brief)
    found = state_of("checkpoints")["args"]
    assert found["synthetic_share"] == 0.7 and found["dropout"] > 0.2


@pytest.mark.parametrize(
    ("plain", "share"), [(["de"], 0.3), (["de", "en"], 0.3), (["de", "fr"], 0)]
)
def test_a_run_ends_on_the_pairs_only_if_they_teach_every_direction(pairs, plain, share):
    write("real.tsv", "".join(f"{en}\t{de}\n" for en, de in pairs))
    write("more.txt", "".join(f"{de} !\n" for _, de in pairs))
    train = ["en,de=real.tsv", *(f"{name}=more.txt" for name in plain)]
    xlm.train(task=BOTH, train=train, max_epoch=2, stop_after=1, show_samples=0, valid_pairs=0)
    assert state_of("checkpoints")["args"]["finetune_share"] == share


def test_it_is_the_default_says_what_it_chose_and_flags_win(corpus, caplog):
    flags = {"train": corpus, "max_update": 2, "dropout": 0.05, "batch_size": 2, "device": "cpu"}
    with caplog.at_level("INFO"):
        xlm.train(**flags)
    stored = tomllib.loads(Path("checkpoints/options.toml").read_text())
    assert "--preset auto, for 0.02 MB of text: --embed-dim 128" in caplog.text
    assert (stored["embed-dim"], stored["vocab-size"], stored["dropout"]) == (128, 1000, 0.05)
    assert "batch-tokens" not in stored
    xlm.train(preset="checkpoints/options.toml", savedir="again", device="cpu")
    xlm.train(**flags, preset="auto", savedir="named", stop_after=1)
    xlm.train(**flags, preset="auto", savedir="named", re_training="auto")
    assert same_weights("checkpoints", "again") and same_weights("checkpoints", "named")


def test_a_shape_flag_takes_the_other_sizes_from_small(corpus):
    xlm.train(train=corpus, layers=1, max_update=1, batch_size=1, device="cpu")
    found = state_of("checkpoints")["args"]
    assert (found["embed_dim"], found["vocab_size"], found["dropout"]) == (256, 8000, 0.1)


def test_a_large_alphabet_fits_and_patience_gets_every_validation():
    text = "".join(chr(0x4E00 + n) + "\n" * (n % 20 == 0) for n in range(2000))
    xlm.train(train=write("a.txt", text), max_update=1, batch_size=1, patience=2, device="cpu")
    found = state_of("checkpoints")["args"]
    assert found["vocab_size"] > 2256 and found["valid_share"] == 1


def test_later_runs_keep_its_long_rows_and_a_recipe_is_not_sized_by_its_first_stage(corpus):
    brief = {"train": corpus, "max_update": 1, "batch_size": 1, "show_samples": 0, "device": "cpu"}
    xlm.train(**brief, savedir="first")
    xlm.train(**brief, init="first")
    assert state_of("checkpoints")["args"]["src_maxlen"] == 256
    recipe = write("r.toml", "[[stage]]\nlr = 0.01\n[[stage]]\nembed-dim = 256\n")
    xlm.train(**brief, preset=recipe, savedir="recipe")
    assert state_of("recipe")["args"]["embed_dim"] == 256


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
def test_translations_begin_at_one_position_also_in_later_runs(train, flags, position):
    train(task="translation", max_update=1, savedir="first", **flags)
    train(task="translation", max_update=1, init="first")
    assert state_of("checkpoints")["args"]["target_position"] == position


@pytest.mark.parametrize(
    ("flags", "shares"),
    [
        ({}, (0.9, 0.3)),
        ({"train": "en,de,fr=three.tsv"}, (0.9, 0.5)),
        ({"task": "masked+translation"}, (0.75, 0.5)),
        ({"translate_share": 0}, (0, 0.5)),
        ({"task": BOTH, "train": ["en,de=two.tsv", "de=plain.txt"]}, (0.9, 0.3)),
        ({"task": BOTH, "train": ["en,de=two.tsv", "en=plain.txt"]}, (0.9, 0.5)),
        ({"preset": "tiny"}, (0.75, 0.5)),
    ],
    ids=str,
)
def test_a_translator_favours_the_order_in_which_a_pair_is_named(corpus, pairs, flags, shares):
    write("two.tsv", "".join(f"{en}\t{de}\n" for en, de in pairs))
    write("plain.txt", "".join(f"Das ist Satz {n}.\n" for n in range(50)))
    write("three.tsv", "".join(f"{en}\t{de}\tLe {en.lower()}\n" for en, de in pairs))
    brief = {"max_update": 1, "batch_size": 1, "show_samples": 0, "best_metric": "valid/loss"}
    brief |= {"calibrate": False, "valid_pairs": 0, "device": "cpu"}
    xlm.train(**{"task": "translation", "train": corpus} | brief | flags)
    found = state_of("checkpoints")["args"]
    assert (found["translate_share"], found["reverse_share"]) == shares


def test_learned_positions_cannot_be_moved(train):
    with pytest.raises(xlm.OptionError, match="--target-position needs the rotary"):
        train(task="translation", architecture="gpt2", target_position=512)


def test_it_is_refused_where_it_has_no_rules(models, corpus):
    with pytest.raises(xlm.OptionError, match="for a new causal, masked or translation"):
        xlm.train(preset="auto", train=corpus, init=models["causal"].path)


def test_a_translator_is_chosen_by_its_mean_chrf(train, caplog):
    with caplog.at_level("INFO"):
        train(best_metric=None, task="translation", max_update=24, valid_updates=8)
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
    train(best_metric=None, task="masked+translation", max_update=1, **flags)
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
