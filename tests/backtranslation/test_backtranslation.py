import itertools
from collections import Counter
from pathlib import Path

import pytest

import xlm
from tests.backtranslation.cipher import babble, enciphered, english, lines, pairs_of, plain_texts
from tests.backtranslation.runs import (
    MIXED,
    assert_tagged,
    batches_of,
    objective_of,
    prepared,
    trained_names,
)
from tests.support import SPECK, metrics_of, same_weights, state_of
from xlm.backtranslation import guards
from xlm.sample import sample_pairs
from xlm.tasks.batch import NO_TARGET

# Large enough to learn a cipher, and with no decoding that a test does not ask for.
SMALL = SPECK | {"embed_dim": 48, "hidden_dim": 128, "layers": 3, "heads": 4, "dropout": 0}
SMALL |= {"vocab_size": 1500, "show_samples": 0, "valid_pairs": 0, "calibrate": False}


@pytest.mark.slow
def test_a_cipher_is_learnt_with_no_pairs():
    flags = {"train": plain_texts(3000, babble), "max_update": 200, "word_list_share": 0.6}
    model = xlm.train(**SMALL, preset="unsupervised", **flags)
    training_texts = set(babble(6000, seed=1))
    new_texts = [text for text in babble(100, seed=2) if text not in training_texts]
    test = pairs_of("test.tsv", new_texts)
    scores = model.evaluate(test, metrics=["chrf", "floors", "round_trip_gain", "copied"], beam=1)
    for direction in ("en-xx", "xx-en"):
        floor = scores[f"translation/{direction}/chrf_wrong_source"]
        assert scores[f"translation/{direction}/chrf"] > max(85, floor + 40)
        assert scores[f"backtranslation/{direction}/round_trip_gain"] > 50
        assert scores[f"backtranslation/{direction}/copied"] == 0
    assert state_of("checkpoints")["args"]["best_metric"] == "valid/round_trip_gain"


@pytest.fixture
def knows_the_cipher(monkeypatch):
    """Stand in for a long run: any network translates rightly, and enough of its text."""
    plain = {enciphered(text): text for text in babble(800, seed=1)}

    def translations(task, sources, options):
        if options.to == "xx":
            return [enciphered(source) for source in sources]
        return [plain.get(source, "") for source in sources]

    monkeypatch.setattr(xlm.TranslationLM, "translations", translations)
    monkeypatch.setattr("xlm.training.lexicons._SYNTHETIC_SHARE", 1000)


def test_with_no_pairs_a_lexicon_is_counted_in_the_models_own_translations(knows_the_cipher):
    flags = SPECK | {"task": "backtranslation", "max_update": 2, "show_samples": 0}
    train = plain_texts(400, babble)
    dictionary = "en,xx=" + lines("words.tsv", ["unwritten\tнеписаный"])
    model = xlm.train(**flags, train=[*train, dictionary], savedir="first")
    into_cipher = {}
    for entry in model.lexicon(to="xx"):
        into_cipher.setdefault(entry.source, entry.target)
    assert into_cipher.pop("unwritten") == "неписаный"
    assert len(into_cipher) > 30
    assert all(target == enciphered(source) for source, target in into_cipher.items())
    word, secret = next(iter(into_cipher.items()))
    assert model.translate(secret, lang="xx", to="en") == word

    # Real pairs do not have to compete with it.
    pairs = pairs_of("pairs.tsv", english(60, seed=1))
    later = xlm.train(init="first", task="translation", train=pairs, max_update=1, savedir="later")
    assert not into_cipher.keys() & {entry.source for entry in later.lexicon(to="xx")}

    xlm.train(**flags, train=train, lexicon=False, savedir="without")
    assert not state_of("without/checkpoint_best.pt")["lexicons"]


def test_a_model_that_copies_is_warned_of_and_gains_nothing_by_its_round_trip(monkeypatch, caplog):
    def copy(task, sources, options):
        return list(sources)

    monkeypatch.setattr(xlm.TranslationLM, "translations", copy)
    xlm.train(**SPECK, task="backtranslation", train=plain_texts(200), max_update=4)
    scores = metrics_of("checkpoints")[-1]
    assert scores["valid/backtranslation/en-xx/copied"] == 1
    assert scores["valid/backtranslation/en-xx/wrong_language"] == 1
    assert scores["valid/backtranslation/en-xx/round_trip_chrf"] == 100
    assert scores["valid/round_trip_gain"] == 0
    assert "100% of the en-xx translations copy their source" in caplog.text


@pytest.mark.slow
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
    objectives = set(map(objective_of, trained_names("whole")))
    assert objectives == {"masked", "word_by_word", "denoising", "backtranslation"}


def test_the_schedule_follows_the_budget_and_an_extension_only_back_translates():
    flags = {"preset": "unsupervised", "train": plain_texts(100), "batch_tokens": 32}
    flags |= {"masked_share": 0.1, "word_list_share": 0.1, "denoise_share": 1}
    _, batches = batches_of(**flags, max_update=100, best_metric="loss", valid_share=0.01)
    objectives = [objective_of(batch.name) for batch in batches]
    assert objectives[:20] == ["masked"] * 10 + ["word_by_word"] * 10
    # Denoising then falls from all of the batches to none.
    assert objectives[20:45].count("denoising") > 12
    assert objectives[75:].count("denoising") < 4

    _, batches = batches_of(re_training="checkpoints", max_update=110, batch_tokens=32)
    assert {objective_of(batch.name) for batch in batches} == {"backtranslation"}


def test_text_in_the_target_language_alone_is_enough_beside_pairs_and_its_sources_are_tagged():
    _, target_text = plain_texts(600)
    data = [pairs_of("pairs.tsv", english(40, seed=5)), target_text]
    shares = {"translate_share": 1, "synthetic_share": 0.7, "finetune_share": 0}
    tokenizer, batches = batches_of(task=MIXED, train=data, max_epoch=1, **shares)
    counts = Counter(batch.name for batch in batches)
    assert counts.keys() == {
        "translation/en-xx",
        "translation/xx-en",
        "backtranslation/en-xx",
        "denoising/xx",
    }
    assert_tagged(batches, tokenizer, "backtranslation")
    real = counts["translation/en-xx"] + counts["translation/xx-en"]
    assert real / len(batches) == pytest.approx(0.3, abs=0.03)
    assert isinstance(xlm.load("checkpoints").translate("the dog sleeps.", to="xx"), str)


def test_three_languages_train_in_every_direction():
    third = "yy=" + lines("c.txt", (text.upper() for text in english(100, seed=9)))
    flags = {"train": [*plain_texts(100), third], "denoise_share": 0, "batch_tokens": 128}
    flags |= {"masked_share": 0, "word_list_share": 0}
    xlm.train(**SPECK | flags, task="backtranslation", max_update=40, lang_embed=True)
    directions = itertools.permutations(["en", "xx", "yy"], 2)
    expected = {f"backtranslation/{source}-{target}" for source, target in directions}
    assert trained_names("checkpoints") == expected


def test_long_lines_are_cut_and_all_of_their_tokens_are_targets():
    long = " ".join(english(30, seed=4))
    train = [f"en={lines('a.txt', [long])}", f"xx={lines('b.txt', [enciphered(long)])}"]
    flags = {"src_maxlen": 20, "architecture": "bert", "lang_alpha": 1, "valid": train}
    tokenizer, batches = batches_of(task="backtranslation", train=train, max_epoch=1, **flags)
    targets = Counter()
    for batch in batches:
        if batch.name.endswith("en"):
            targets.update(batch.targets[batch.targets != NO_TARGET].tolist())
    del targets[tokenizer.eos_id]
    assert targets == Counter(tokenizer.encode(long))


def test_validation_pairs_choose_by_chrf_and_calibrate():
    valid = pairs_of("valid.tsv", english(20, seed=3))
    xlm.train(**SPECK, preset="unsupervised", train=plain_texts(100), valid=valid, max_update=3)
    state = state_of("checkpoints/checkpoint_best.pt")
    assert state["args"]["best_metric"] == "valid/chrf"
    assert state["calibration"]["backtranslation"].keys() == {"en-xx", "xx-en"}


def test_a_pretrained_model_goes_on_with_the_recipe(models):
    flags = {"init": models["masked"].path, "train": plain_texts(60), "device": "cpu"}
    xlm.train(**flags, preset="unsupervised", max_update=5, batch_tokens=256)
    objectives = set(map(objective_of, trained_names("checkpoints")))
    assert objectives & {"word_by_word", "backtranslation"}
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


def test_a_translation_in_the_same_letters_is_no_copy():
    english, german = zip(*sample_pairs(("en", "de"), 50, seed=1), strict=True)
    train = [f"en={lines('a.txt', english)}", f"de={lines('b.txt', german)}"]
    trainer = prepared(task="backtranslation", tokenizer="char", train=train)
    task = trainer.network.by_name["backtranslation"]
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
    plain_texts(50)
    texts = english(50, seed=2)
    pairs_of("p.tsv", texts)
    lines("t.en", texts)
    lines("t.xx", map(enciphered, texts))
    prepared(train=train.split(), **flags)
    assert note in caplog.text
    assert "with no en-xx pairs" not in caplog.text


def test_two_codes_of_one_language_and_split_words_are_refused():
    train = plain_texts(50)
    pairs_of("p.tsv", english(50, seed=2))
    with pytest.raises(xlm.DataError, match="yo and yor name one language"):
        prepared(task=MIXED, train=["en,yor=p.tsv", "yo=b.txt"])
    with pytest.raises(xlm.OptionError, match="Leave out --subword-dropout"):
        prepared(preset="unsupervised", train=train, subword_dropout=0.1)
