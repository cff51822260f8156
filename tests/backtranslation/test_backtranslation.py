import logging
import random
from collections import Counter
from pathlib import Path

import pytest
import torch

import xlm
from tests.backtranslation.cipher import babble, enciphered, english, lines, pairs_of, plain_texts
from tests.support import SPECK, metrics_of, same_weights, state_of, write
from xlm.backtranslation import guards
from xlm.backtranslation.words import Words
from xlm.sample import sample_pairs
from xlm.training.trainer import Trainer

SMALL = SPECK | {"embed_dim": 48, "hidden_dim": 128, "layers": 3, "heads": 4, "dropout": 0}
SMALL |= {"vocab_size": 1500, "show_samples": 0, "valid_pairs": 0, "calibrate": False}
MIXED = "translation+backtranslation"


def trained(folder):
    """The objectives that a run has trained, such as denoising/en."""
    names = {name for row in metrics_of(folder) for name in row if name.startswith("train/")}
    return {name[6:-5] for name in names if name.endswith("/loss")} - {""}


def batches_of(**flags):
    """The tokenizer, and the batches of each update."""
    trainer, seen = Trainer(**SPECK | flags), []
    step = trainer.train_step
    trainer.train_step = lambda task, batches, f: seen.extend(batches) or step(task, batches, f)
    trainer.fit()
    return trainer.network.tokenizer, seen


def test_a_cipher_is_learnt_with_no_pairs():
    flags = {"train": plain_texts(3000, babble), "max_update": 200, "word_list_share": 0.6}
    model = xlm.train(**SMALL, preset="unsupervised", **flags)
    known = {*babble(6000, seed=1)}
    test = pairs_of("test.tsv", [text for text in babble(100, seed=2) if text not in known])
    scores = model.evaluate(test, metrics=["chrf", "floors", "round_trip_gain", "copied"], beam=1)
    for direction in ("en-xx", "xx-en"):
        floor = scores[f"translation/{direction}/chrf_wrong_source"]
        assert scores[f"translation/{direction}/chrf"] > max(85, floor + 40)
        assert scores[f"backtranslation/{direction}/round_trip_gain"] > 50
        assert scores[f"backtranslation/{direction}/copied"] == 0
    assert state_of("checkpoints")["args"]["best_metric"] == "valid/round_trip_gain"


def test_a_model_that_copies_is_warned_of_and_gains_nothing_by_its_round_trip(monkeypatch, caplog):
    monkeypatch.setattr(xlm.TranslationLM, "translations", lambda _, sources, __: list(sources))
    xlm.train(**SPECK, task="backtranslation", train=plain_texts(200), max_update=4)
    last, name = metrics_of("checkpoints")[-1], "valid/backtranslation/en-xx"
    assert last[f"{name}/copied"] == last[f"{name}/wrong_language"] == 1
    assert last[f"{name}/round_trip_chrf"] == 100 and last["valid/round_trip_gain"] == 0
    assert "100% of the en-xx translations copy their source" in caplog.text


def test_the_guard_fires_on_weights_that_copy_whatever_chooses_the_checkpoint(caplog):
    texts = english(1000, seed=1)  # one language under two names, so that denoising is all there is
    train = [f"en={lines('a.txt', texts[::2])}", f"xx={lines('b.txt', texts[1::2])}"]
    flags = {"denoise_share": 1, "best_metric": "loss", "target_position": 512}
    xlm.train(**SMALL | flags, task="backtranslation", train=train, max_update=100)
    assert metrics_of("checkpoints")[-1]["valid/backtranslation/en-xx/copied"] > 0.5
    assert "collapsed into copying" in caplog.text


def test_resuming_is_exact_in_every_stage_of_the_recipe():
    flags = SPECK | {"preset": "unsupervised", "train": plain_texts(150), "max_update": 24}
    flags |= {"masked_share": 0.2, "word_list_share": 0.3, "dropout": 0.1, "show_samples": 0}
    xlm.train(**flags, savedir="whole", denoise_share=0.9)
    for update in (3, 9, 13, 18, None):
        xlm.train(**flags, denoise_share=0.9, stop_after=update, re_training="auto")
    assert same_weights("whole", "checkpoints")
    assert metrics_of("whole") == metrics_of("checkpoints")
    objectives = {name.partition("/")[0] for name in trained("whole")}
    assert objectives == {"masked", "word_by_word", "denoising", "backtranslation"}


def test_the_schedule_follows_the_budget_and_an_extension_only_back_translates():
    flags = {"preset": "unsupervised", "train": plain_texts(100), "batch_tokens": 32}
    shares = {"masked_share": 0.1, "word_list_share": 0.1, "denoise_share": 1}
    _, seen = batches_of(**flags, **shares, max_update=100, best_metric="loss", valid_share=0.01)
    names = [batch.name.partition("/")[0] for batch in seen]
    assert names[:20] == ["masked"] * 10 + ["word_by_word"] * 10
    assert names[20:45].count("denoising") > 12 and names[75:].count("denoising") < 4
    _, seen = batches_of(re_training="checkpoints", max_update=110, batch_tokens=32)
    assert {batch.name.partition("/")[0] for batch in seen} == {"backtranslation"}


def test_text_in_the_target_language_alone_is_enough_beside_pairs_and_its_sources_are_tagged():
    data = [pairs_of("pairs.tsv", english(40, seed=5)), plain_texts(600)[1]]
    shares = {"translate_share": 1, "synthetic_share": 0.7, "finetune_share": 0}
    tokenizer, seen = batches_of(task=MIXED, train=data, max_epoch=1, **shares)
    tag, counts = tokenizer.controls["<synthetic>"], Counter(batch.name for batch in seen)
    assert counts.keys() == {
        "translation/en-xx", "translation/xx-en", "backtranslation/en-xx", "denoising/xx",
    }  # fmt: skip
    for batch in seen:
        tags = (batch.tokens == tag).sum(1)
        assert (tags == batch.name.startswith("back")).all() and not (batch.targets == tag).any()
    real = counts["translation/en-xx"] + counts["translation/xx-en"]
    assert real / len(seen) == pytest.approx(0.3, abs=0.03)
    assert isinstance(xlm.load("checkpoints").translate("the dog sleeps.", to="xx"), str)


def test_three_languages_train_in_every_direction():
    third = "yy=" + lines("c.txt", (text.upper() for text in english(100, seed=9)))
    flags = {"train": [*plain_texts(100), third], "denoise_share": 0, "batch_tokens": 128}
    xlm.train(**SPECK | flags, task="backtranslation", max_update=40, lang_embed=True)
    names = ("en", "xx", "yy")
    expected = {f"backtranslation/{a}-{b}" for a in names for b in names if a != b}
    assert trained("checkpoints") == expected


def test_long_lines_are_cut_and_all_of_their_tokens_are_targets():
    long = " ".join(english(30, seed=4))
    train = [f"en={lines('a.txt', [long])}", f"xx={lines('b.txt', [enciphered(long)])}"]
    flags = {"src_maxlen": 20, "architecture": "bert", "lang_alpha": 1, "valid": train}
    tokenizer, seen = batches_of(task="backtranslation", train=train, max_epoch=1, **flags)
    targets = torch.cat([b.targets[b.targets > -1] for b in seen if b.name.endswith("en")])
    assert Counter(targets[targets != tokenizer.eos_id].tolist()) == Counter(tokenizer.encode(long))


def test_a_dictionary_is_never_held_out_and_overrides_the_induced_list(caplog):
    words = "en,xx=" + write("words.tsv", "the\tъъ\n" + "one two\tthree four five\n")
    flags = {"train": [*plain_texts(200), words], "masked_share": 0, "word_list_share": 0.9}
    tokenizer, seen = batches_of(preset="unsupervised", max_update=10, **flags)
    written = " ".join(
        tokenizer.decode(row[:end])
        for batch in seen
        if batch.name == "word_by_word/xx-en"
        for row, end in zip(batch.tokens, batch.prefix, strict=True)
    )
    assert "ъъ" in written.split()
    assert "1 en-xx pairs are not trained on" in caplog.text
    assert not [name for name in metrics_of("checkpoints")[-1] if "/translation/" in name]


@pytest.mark.parametrize("names", ["en,xx", "xx,en"])
def test_a_dictionary_with_swapped_columns_is_noticed(names, caplog):
    train = plain_texts(200)
    pairs_of("words.tsv", sorted({*Path("a.txt").read_text().split()})[:30])
    Trainer(**SPECK, preset="unsupervised", train=[*train, f"{names}=words.tsv"])
    assert ("dictionary pairs looks like" in caplog.text) == (names == "xx,en")


@pytest.mark.parametrize("entries", [0, 40])
def test_texts_that_share_too_little_are_named(caplog, entries):
    train = plain_texts(300)
    common = Counter(Path("a.txt").read_text().split()).most_common(entries)
    train += [pairs_of("words.tsv", (word for word, _ in common))] if entries else []
    with caplog.at_level(logging.WARNING):
        Trainer(**SPECK | {"vocab_size": 1500}, preset="unsupervised", train=train)
    assert ("en and xx texts share too little" in caplog.text) == (not entries)


def test_validation_pairs_choose_by_chrf_and_calibrate():
    valid = pairs_of("valid.tsv", english(20, seed=3))
    xlm.train(**SPECK, preset="unsupervised", train=plain_texts(100), valid=valid, max_update=3)
    state = state_of("checkpoints/checkpoint_best.pt")
    assert state["args"]["best_metric"] == "valid/chrf"
    assert state["calibration"]["backtranslation"].keys() == {"en-xx", "xx-en"}


def test_a_pretrained_model_goes_on_with_the_recipe(models):
    flags = {"init": models["masked"].path, "train": plain_texts(60), "device": "cpu"}
    xlm.train(**flags, preset="unsupervised", max_update=5, batch_tokens=256)
    assert {"word_by_word", "backtranslation"} & {n.split("/")[0] for n in trained("checkpoints")}
    assert state_of("checkpoints")["args"]["embed_dim"] == SPECK["embed_dim"]


def test_the_built_in_sample_serves():
    xlm.train(**SPECK, task="backtranslation", max_update=2)
    assert xlm.load("checkpoints").languages == ("en", "de")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"train": "en=a.txt"}, "plain text in two languages"),
        ({"train": ["a.txt", "xx=b.txt"]}, "needs the language of"),
        ({"train": "en,xx=pairs.tsv", "task": MIXED}, "plain text in no language"),
        ({"train": ["en=a.txt", "en,xx=pairs.tsv"]}, "translation\\+backtranslation"),
        ({"shard": True}, "Leave out --shard"),
        ({"lines": "document"}, "a sentence a line"),
        ({"directions": "en-xx"}, "add xx-en to --directions"),
        ({"max_epoch": 0}, "schedule over the run"),
        ({"masked_share": 0.5, "word_list_share": 0.5}, "no time for back-translation"),
        ({"task": "masked", "denoise_share": 0.5}, "is for --task backtranslation"),
    ],
)
def test_what_cannot_work_is_refused_by_name(flags, message):
    pairs_of("pairs.tsv", english(20, seed=5))
    with pytest.raises(xlm.XLMError, match=message):
        xlm.train(**SPECK | {"task": "backtranslation", "train": plain_texts(20)} | flags)
    assert not list(Path().glob("checkpoints/*.pt"))


@pytest.mark.parametrize("kind", ["bpe", "char", "word"])
def test_words_are_found_with_any_vocabulary(kind):
    text = "the sleepiest dog barks" + ", 我们" * (kind != "word")
    tokenizer = xlm.Tokenizer.learn([text, "a the dog"] * 3, kind=kind, size=300)
    (found,) = Words(tokenizer).split(torch.tensor([[*tokenizer.encode(text), tokenizer.pad_id]]))
    spelt = [tokenizer.decode(word).strip() for word in found]
    assert spelt[:5] == ["the", "sleepiest", "dog", "barks"] + [","] * (kind != "word")
    assert [token for word in found for token in word] == tokenizer.encode(text)


def test_noise_moves_drops_and_masks_whole_words(tokenizer):
    words, text = Words(tokenizer), "Qab Qcd Qef Qgh Qij Qkl Qmn Qop"
    tokens = torch.tensor([tokenizer.encode(text) + [tokenizer.pad_id] * 3] * 500)
    noisy = words.noised(tokens, torch.Generator().manual_seed(0))
    rows = [tokenizer.decode(row).split() for row in noisy]
    assert {word for row in rows for word in row} == {*text.split()}
    assert sum(map(len, rows)) / 4000 == pytest.approx(0.8, abs=0.03)
    masked = (noisy == tokenizer.mask_id).sum() / (tokens != tokenizer.pad_id).sum()
    assert masked == pytest.approx(0.1, abs=0.02)
    moves = {abs(n - text.split().index(w)) for row in rows if row[7:] for n, w in enumerate(row)}
    assert moves == {0, 1, 2}


@pytest.mark.parametrize("kind", ["bpe", "char"])
def test_a_dictionary_matches_phrases_and_words_without_spaces(kind):
    texts = {"en": "so, hot dog", "zh": "这，热狗"}
    train = [f"{name}={lines(f'a.{name}', [text] * 9)}" for name, text in texts.items()]
    words = "en,zh=" + write("words.tsv", "hot dog\t热狗\nso\t这\n")
    flags = {"tokenizer": kind, "vocab_size": 290, "train": [*train, words], "valid": train}
    trainer = Trainer(**SPECK | flags, preset="unsupervised")
    task = trainer.network.by_name["backtranslation"]
    (listed,) = task._word_lists.values()
    for language, ending in (("en", "热狗"), ("zh", " hot dog")):
        tokens = torch.tensor([task.tokenizer.encode(texts[language])])
        (written,) = listed.translate(tokens, language, random.Random(0))
        assert task.tokenizer.decode(written).endswith(ending)


def task_of(**flags):
    return Trainer(**SPECK | flags).network.by_name["backtranslation"]


@pytest.mark.parametrize("kind", ["bpe", "char"])
def test_a_dictionary_matches_hyphens_and_a_lines_first_word(kind):
    words = "en,xx=" + write("words.tsv", "mother-in-law\tъъ\n")
    task = task_of(preset="unsupervised", tokenizer=kind, train=[*plain_texts(50), words])
    (listed,) = task._word_lists.values()
    tokens = torch.tensor([task.tokenizer.encode("mother-in-law mother-in-law")])
    assert task.tokenizer.decode(listed.translate(tokens, "en", random.Random(0))[0]) == "ъъ ъъ"


def test_a_translation_in_the_same_letters_is_no_copy():
    english, german = zip(*sample_pairs(("en", "de"), 50, seed=1), strict=True)
    train = [f"en={lines('a.txt', english)}", f"de={lines('b.txt', german)}"]
    task = task_of(task="backtranslation", tokenizer="char", train=train)
    assert guards.output_scores(task, ("en", "de"), english, german)["copied"] == 0
    assert guards.output_scores(task, ("en", "de"), english, english)["copied"] == 1


@pytest.mark.parametrize(
    ("train", "flags", "note"),
    [
        ("en,xx=p.tsv xx=b.txt fr=a.txt", {"task": MIXED}, "with no xx-fr pairs"),
        ("en,xx=p.tsv xx=b.txt", {"task": MIXED, "word_list_share": 0.2}, "plain text in both"),
        ("en=t.en xx=t.xx", {"preset": "unsupervised"}, "t.en and t.xx are read as unaligned"),
    ],
)
def test_a_start_that_is_worse_than_it_seems_is_named(train, flags, note, caplog):
    plain_texts(50), pairs_of("p.tsv", texts := english(50, seed=2))
    lines("t.en", texts), lines("t.xx", map(enciphered, texts))
    task_of(train=train.split(), **flags)
    assert note in caplog.text
    assert "with no en-xx pairs" not in caplog.text


def test_two_codes_of_one_language_and_split_words_are_refused():
    train = plain_texts(50)
    pairs_of("p.tsv", english(50, seed=2))
    with pytest.raises(xlm.DataError, match="yo and yor name one language"):
        task_of(task=MIXED, train=["en,yor=p.tsv", "yo=b.txt"])
    with pytest.raises(xlm.OptionError, match="Leave out --subword-dropout"):
        task_of(preset="unsupervised", train=train, subword_dropout=0.1)
